"""The `shm` backend: all ranks on one host, through shared memory."""
