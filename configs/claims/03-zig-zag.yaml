# Sigmoid isn't zero-centred, so one unit's weight gradients share a sign.
# Tanh cures it. ReLU is never negative either.
activations: [sigmoid, tanh, "relu:he"]
depth: 3
train: {epochs: 5}

expect:
  - {stack: sigmoid, sign_agreement: [1, 1]}
  - {stack: tanh, sign_agreement: [0, 0.2]}
  - {stack: "relu:he", sign_agreement: [1, 1], accuracy: [0.85, 1]}
