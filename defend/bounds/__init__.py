"""Interval bounds: what a model can output on a whole box of inputs."""
