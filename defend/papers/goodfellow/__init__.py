"""Goodfellow, Shlens and Szegedy 2015, beyond its adversarial training."""
