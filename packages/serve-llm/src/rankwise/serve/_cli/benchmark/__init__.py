"""`rankwise bench serve`."""
