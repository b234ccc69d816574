# Tanh's phase diagram. Left of the critical line inputs merge and gradients
# vanish; right of it, gradients explode.
activations: [tanh]
init: lecun
depth: 200
width: 256
batch: 4
seeds: 3
sweep:
  gain: {from: 0.7, to: 2.2, steps: 16}
  bias_std: [0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5]
