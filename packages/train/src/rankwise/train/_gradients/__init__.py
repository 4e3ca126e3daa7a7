"""Gradient accumulation whose result doesn't depend on the number of workers."""
