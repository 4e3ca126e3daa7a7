"""The public BackendExecutor. Users' pickles name this path, so it must not move."""
