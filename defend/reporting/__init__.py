"""Results for people: the terminal, figures, the HTML page and W&B."""
