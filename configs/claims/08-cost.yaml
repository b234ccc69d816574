# Exponentials make sigmoid and tanh dearer than ReLU. Timings depend on the
# machine, so there is no expectation: `actlab show relu sigmoid tanh` measures them.
activations: ["relu:he", sigmoid, tanh]
depth: 10
