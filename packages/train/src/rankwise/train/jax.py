"""Training with JAX."""

from rankwise.train._backends.jax_cluster import JaxConfig

__all__ = ["JaxConfig"]
