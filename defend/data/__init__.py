"""Tensors from files, datasets and loaders."""
