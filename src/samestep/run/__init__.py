"""A run from its request to its folder: the start, the plan, the ranks and the loop. Also `train()` and `eval`."""
