# ReLU units die under a large negative bias, and leaky ReLU's don't.
activations:
  - {activation: relu, label: relu}
  - {activation: relu, bias_mean: -3, label: relu-bias}
  - {activation: leaky_relu, bias_mean: -3, label: leaky-bias}
init: he
data: digits
depth: 4
batch: 128
train: {epochs: 10}

expect:
  - {stack: relu, epoch: last, dead: [0, 0.1], accuracy: [0.9, 1]}
  - {stack: relu-bias, finding: dead_units, epoch: last, dead: [0.7, 1], accuracy: [0, 0.2]}
  - {stack: leaky-bias, epoch: last, dead: [0, 0], accuracy: [0, 0.2]}
