"""Files that must survive: checkpoints and training state, each written atomically."""
