"""The few ops that models are made of: in plain PyTorch, and as native kernels."""
