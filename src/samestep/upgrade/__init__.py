"""Stored formats of earlier releases, made into today's as they are read. Only readers import this package."""
