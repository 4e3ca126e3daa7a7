"""The few ops that models are made of: in plain PyTorch, in C and for CUDA."""
