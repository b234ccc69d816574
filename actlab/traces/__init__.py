"""What a model did: its graph, its trunk and what was read along it. Nothing here loads PyTorch."""
