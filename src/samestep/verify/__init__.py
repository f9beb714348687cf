"""Proof that bits agree: across layouts and with plain references (`verify`), in a replay (`audit`), and `diff`."""
