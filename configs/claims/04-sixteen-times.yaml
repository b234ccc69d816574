# tanh(x) = 2 sigmoid(2x) - 1, and tanh's variance is about 16 times sigmoid's.
activations:
  - sigmoid
  - tanh
  - {activation: 2 * sigmoid(2 * x) - 1, label: stretched-sigmoid}
depth: 60
seeds: 32
at_layers: [0, 1, 2, 5, 10, 20, 35, 59]

expect:
  - {stack: sigmoid, layer: 1, var: [0.0155, 0.0165]}
  - {stack: tanh, layer: 1, var: [0.23, 0.24]}
  - {stack: stretched-sigmoid, layer: 1, var: [0.23, 0.24]}
  - {stack: sigmoid, layer: 59, var: [0.014, 0.0155]}
  - {stack: tanh, layer: 59, var: [0.007, 0.01]}
