name: fixture
activations:
- {activation: sigmoid, label: sigmoid}
- {activation: relu, label: =tiny, gain: 1.0e-80, init: he_uniform}
init: xavier_normal
gain: 1.0
bias_mean: 0.0
bias_std: 0.0
norm: none
dropout: 0.0
residual: 0.0
depth: 3
width: 24
input_corr: 0.0
scaling: standardize
input_mean: 0.0
input_std: 1.0
batch: 2
seeds: 2
seed: 0
gradients: true
at_layers: [2]
bins: 3
engine: auto
