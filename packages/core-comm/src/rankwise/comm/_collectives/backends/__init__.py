"""The backends that move a communicator's data."""
