"""What an attacker may do: a norm, a budget and the bounds. Only here do norms differ."""
