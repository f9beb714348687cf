"""The gradient reducer, ZeRO and slices."""
