"""Dataset shards, samplers and data loaders, which give each rank its part of the data."""

from rankwise.train._data import randomness  # noqa: F401  records seeds before user code sets any
