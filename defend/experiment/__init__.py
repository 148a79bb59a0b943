"""Reads a recipe and wires training, evaluation and reporting together."""
