"""Generation: the key-value cache, drawing tokens, batches of rows, and text."""
