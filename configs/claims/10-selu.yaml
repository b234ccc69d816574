# SELU normalises itself under LeCun weights, from inputs of any scale.
activations:
  - selu
  - {activation: selu, input_std: 0.1, label: selu-small}
  - {activation: selu, input_std: 10, label: selu-large}
init: lecun
depth: 100

expect:
  - {stack: selu, layer: 99, mean: [-0.02, 0.02], var: [0.95, 1.05]}
  - {stack: selu-small, layer: 99, mean: [-0.02, 0.02], var: [0.95, 1.05]}
  - {stack: selu-large, layer: 99, mean: [-0.02, 0.02], var: [0.95, 1.05]}
