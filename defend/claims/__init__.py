"""A paper's claims: how they are measured, and how they are judged."""
