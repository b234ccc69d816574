# He's gain doesn't suit GELU: the variance is near 1e-27 by layer 100.
activations: ["gelu:he", "relu:he"]
depth: 101
seeds: 32

expect:
  - {stack: "gelu:he", layer: 100, log10_var: [-28, -26]}
  - {stack: "relu:he", layer: 100, var: [0.1, 1]}
