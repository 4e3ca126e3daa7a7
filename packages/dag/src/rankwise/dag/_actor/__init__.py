"""An actor's side of a running graph."""
