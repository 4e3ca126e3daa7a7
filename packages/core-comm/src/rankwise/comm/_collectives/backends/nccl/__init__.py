"""The `nccl` backend: GPU tensors through the binding that CuPy has."""
