"""Training with TensorFlow."""

from rankwise.train._backends.tensorflow_cluster import TensorflowConfig

__all__ = ["TensorflowConfig"]
