"""Backends, which set up torch, JAX or TensorFlow on the workers."""
