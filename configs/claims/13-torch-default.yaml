# Under nn.Linear's default, ReLU's variance looks flat only because of the biases.
activations:
  - {activation: relu, init: torch_default, label: with-biases}
  - {activation: relu, init: "variance_scaling(1/3, fan_in, uniform)", label: no-biases}
depth: 30
width: 256

expect:
  - {stack: with-biases, layer: 10, var: [4e-4, 7e-4]}
  - {stack: with-biases, layer: 29, var: [4e-4, 7e-4], finding: collapsed_inputs}
  - {stack: no-biases, layer: 29, log10_var: [-24.5, -22.5]}
