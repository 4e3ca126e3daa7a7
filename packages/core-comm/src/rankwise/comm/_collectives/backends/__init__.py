"""What moves a communicator's data."""
