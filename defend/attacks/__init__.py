"""Attacks: functions of a model and tensors, with no files, logging or recipe."""
