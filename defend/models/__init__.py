"""Architectures, and the layers that they need."""
