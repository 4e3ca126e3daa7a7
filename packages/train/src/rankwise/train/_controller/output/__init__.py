"""What the workers print: reading it, showing it in the driver, and keeping it in the run."""
