{name: net-build, probe: 'net.py:build', batch: 16, gradients: true, seed: 0, seeds: 1}
