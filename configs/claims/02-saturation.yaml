# Sigmoid and tanh saturate, and their gradients vanish. Inputs far from zero
# make it worse, and centring them speeds up learning.
activations:
  - sigmoid
  - {activation: sigmoid, input_mean: 10, label: sigmoid-shifted}
  - tanh
  - {activation: tanh, input_mean: 10, label: tanh-shifted}
data: digits
depth: 10
batch: 128
train: {epochs: 5}

expect:
  - {stack: sigmoid, finding: vanishing_gradients}
  - {stack: sigmoid, layer: 5, saturated: [0, 0.01]}
  - {stack: sigmoid-shifted, finding: saturated}
  - {stack: tanh, healthy: true, accuracy: [0.9, 1]}
  - {stack: tanh-shifted, finding: saturated, accuracy: [0, 0.7]}
