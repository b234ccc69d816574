# Deep sigmoid and tanh outputs look normal, and sigmoid's mean stays at 0.5.
# One wide network and one input, so that each histogram is of one distribution.
activations: [sigmoid, tanh]
depth: 100
width: 20000
batch: 1
seeds: 1
gradients: false

expect:
  - {stack: sigmoid, layer: 0, mean: [0.495, 0.505]}
  - {stack: sigmoid, layer: 99, mean: [0.495, 0.505]}
