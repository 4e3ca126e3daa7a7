"""Worker processes, and the two launchers that start them."""
