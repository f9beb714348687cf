"""Flags, presets, config files and the recipe."""
