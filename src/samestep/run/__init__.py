"""The recipe and the layout, their assembly, the one loop, and evaluation."""
