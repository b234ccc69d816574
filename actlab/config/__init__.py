"""YAML and flags to one validated model."""
