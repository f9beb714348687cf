"""The arithmetic: `reference` defines each operation, and `cpu` and `cuda` compute the same faster."""
