# Softmax gives a distribution: three positive outputs that sum to 1, and so
# have a mean of 1/3. `actlab show softmax --at=2.4,-0.6,1.2` has the rest.
activations: [softmax]
depth: 1
width: 3
batch: 256

expect:
  - {stack: softmax, layer: 0, mean: [0.333333333, 0.333333334]}
