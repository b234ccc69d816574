# With no activation, a deep stack is one linear map, and can't learn the spirals.
activations:
  - linear
  - {activation: linear, depth: 1, label: one-layer}
  - tanh
  - relu:he
depth: 4
train: {epochs: 20}

expect:
  - {stack: linear, accuracy: [0.3, 0.6], loss: [0.85, 0.9]}
  - {stack: one-layer, accuracy: [0.3, 0.6], loss: [0.85, 0.9]}
  - {stack: tanh, accuracy: [0.95, 1]}
  - {stack: "relu:he", accuracy: [0.95, 1]}
