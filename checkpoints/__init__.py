"""Trained models that ship with the package; `defend.load(NAME)` opens one."""
