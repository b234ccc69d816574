# ReLU units die under a large learning rate, and leaky ReLU's don't.
activations: [relu, leaky_relu]
init: he
data: digits
depth: 4
train: {epochs: 10, optimizer: adam, learning_rate: 0.1}

expect:
  - {stack: relu, epoch: last, dead: [0.5, 1]}
  - {stack: leaky_relu, epoch: last, dead: [0, 0]}
