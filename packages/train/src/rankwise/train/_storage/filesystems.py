"""Finds the fsspec file system for a path, and tells whether it can rename files."""

import os
from typing import Any

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

_OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "abfs", "az", "oss", "oci"})


def resolve(url: str | os.PathLike[str], filesystem: Any) -> tuple[Any, str]:
    """`filesystem` is fsspec's or pyarrow's. Without one, `url` is a URL or a local path."""
    text = os.fspath(url)
    if filesystem is None:
        if "://" in text or text.partition("::")[0] in fsspec.available_protocols():
            filesystem, path = fsspec.url_to_fs(text)
            return filesystem, path
        filesystem = LocalFileSystem()  # fsspec would read a "::" in the name as a chain of URLs
    elif type(getattr(filesystem, "handler", None)).__name__ == "FSSpecHandler":
        filesystem = filesystem.handler.fs  # that handler deletes by pattern
    elif not isinstance(filesystem, fsspec.AbstractFileSystem):
        filesystem = ArrowFSWrapper(filesystem)
    return filesystem, filesystem._strip_protocol(text)


def can_rename(filesystem: Any) -> bool:
    """An object store can only copy and delete. It needs no rename: an object appears whole."""
    for wrapped in ("fs", "base_fs"):
        if (inner := getattr(filesystem, wrapped, None)) is not None:
            return can_rename(inner)
    if not isinstance(filesystem, fsspec.AbstractFileSystem):
        return getattr(filesystem, "type_name", None) not in _OBJECT_STORES
    names = filesystem.protocol
    is_store = _OBJECT_STORES.intersection([names] if isinstance(names, str) else names)
    return not is_store and type(filesystem).mv is not fsspec.AbstractFileSystem.mv
