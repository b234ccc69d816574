# Layers 0 to 9 of the main experiment, for one input.
activations: [sigmoid, tanh]
depth: 10
width: 500
init: xavier
batch: 1
seeds: 200

expect:
  - {stack: sigmoid, layer: 0, var: [0.041, 0.046]}
  - {stack: tanh, layer: 0, var: [0.38, 0.41]}
  - {stack: tanh, layer: 9, var: [0.048, 0.056]}
