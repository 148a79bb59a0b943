"""Measurements of robustness: sweeps, distances, the audit and their statistics."""
