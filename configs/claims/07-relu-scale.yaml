# ReLU is unbounded and can explode. Xavier halves its variance at each layer,
# and He keeps it.
activations: ["relu:xavier", "relu:he", "relu:normal(std=1)"]
depth: 50
seeds: 32

expect:
  - {stack: "relu:xavier", layer: 0, var: [0.32, 0.36]}
  - {stack: "relu:xavier", layer: 1, var: [0.16, 0.18]}
  - {stack: "relu:xavier", layer: 49, log10_var: [-15.7, -14.9]}
  - {stack: "relu:he", layer: 49, var: [0.35, 0.9]}
  - {stack: "relu:normal(std=1)", finding: exploding_signal, layer: 49, log10_var: [119, 120]}
