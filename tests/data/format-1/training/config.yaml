name: tanh-training
activations:
- {activation: tanh, label: tanh}
init: xavier_normal
gain: 1.0
bias_mean: 0.0
bias_std: 0.0
norm: none
dropout: 0.0
residual: 0.0
depth: 1
width: 4
input_corr: 0.0
data: digits
scaling: standardize
input_mean: 0.0
input_std: 1.0
batch: 8
seeds: 1
seed: 0
gradients: true
bins: 2
engine: auto
train: {epochs: 2, optimizer: sgd, learning_rate: auto, momentum: 0.9, batch_size: 64}
