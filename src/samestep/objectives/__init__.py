"""What a step minimises. An objective is chosen apart from the model: see `choose.py`."""
