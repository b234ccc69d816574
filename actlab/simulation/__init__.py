"""Measuring real random networks: the engines, their layers, statistics and training."""
