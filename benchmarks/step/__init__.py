"""The whole training step, including data loading, against the same models in plain PyTorch."""
