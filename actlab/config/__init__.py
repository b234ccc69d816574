"""YAML, flags and data files to one validated model."""
