"""What `shm`, `tcp` and `hierarchical` share: the engine in C, and the Python around it."""
