"""The exact step for a user's own model and loop. `samestep` exports what is public."""
