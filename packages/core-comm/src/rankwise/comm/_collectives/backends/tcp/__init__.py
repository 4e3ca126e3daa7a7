"""The `tcp` and `hierarchical` backends. The data moves in C; here ranks connect and keep watch."""
