"""Recipes that ship with the package; `defend list` shows them."""
