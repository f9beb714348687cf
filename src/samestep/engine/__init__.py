"""One training step for any module, objective and dataset, on any layout."""
