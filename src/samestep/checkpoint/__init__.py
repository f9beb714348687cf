"""Checkpoints and model files: one container and one session, for runs and for `Stepper`."""
