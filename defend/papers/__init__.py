"""What reproducing a paper needs: its claims, and its ways of measuring."""
