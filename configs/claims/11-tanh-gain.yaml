# PyTorch's gain of 5/3 keeps tanh's standard deviation at 0.651, while the
# gradient's size grows about 10,000 times in 100 layers.
activations:
  - {activation: tanh, gain: 5/3, label: tanh-torch}
depth: 100

expect:
  - {stack: tanh-torch, layer: 99, var: [0.416, 0.432]}
  - {stack: tanh-torch, layer: 0, log10_grad_var: [7.5, 8.5], finding: exploding_gradients}
