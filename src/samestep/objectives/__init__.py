"""What a step minimises. An objective is chosen apart from the model, in `run/assemble.py`."""
