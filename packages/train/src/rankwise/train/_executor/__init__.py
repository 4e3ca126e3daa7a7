"""Keeping a ranked group of workers, and running one function on it."""
