"""Setting a framework up on the workers."""
