"""The ops as native C kernels."""
