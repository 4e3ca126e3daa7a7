"""The base classes of a backend, where Ray Train has them. `rankwise.train` has them too."""

from rankwise.train._backends.backend import Backend, BackendConfig

__all__ = ["Backend", "BackendConfig"]
