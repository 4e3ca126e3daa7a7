"""The driver's side of a run: the worker group, its attempts, recovery and publishing."""
