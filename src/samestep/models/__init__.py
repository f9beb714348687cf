"""The kinds of model that a run can train, each a plain single-device network behind a `ModelSpec`, and LoRA."""
