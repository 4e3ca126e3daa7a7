"""The ops on a GPU. Under `TRITON_INTERPRET=1` the same code runs on CPU tensors."""
