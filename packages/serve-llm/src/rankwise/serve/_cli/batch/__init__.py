"""`rankwise run-batch`."""
