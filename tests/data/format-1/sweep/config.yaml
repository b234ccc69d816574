name: tanh-sweep
activations:
- {activation: tanh, label: tanh}
init: xavier_normal
gain: 1.0
bias_mean: 0.0
bias_std: 0.0
norm: none
dropout: 0.0
residual: 0.0
depth: 3
width: 8
input_corr: 0.0
scaling: standardize
input_mean: 0.0
input_std: 1.0
batch: 8
seeds: 1
seed: 0
gradients: true
bins: 40
engine: auto
sweep:
  gain: [1.0, 2.0]
  bias_std: [0.0, 0.1]
