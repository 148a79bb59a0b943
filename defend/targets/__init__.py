"""A user's model as attacks and objectives see it."""
