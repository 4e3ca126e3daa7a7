"""The driver's side of a running graph."""
