"""The `gguf` package's reader, made quick on vocabularies and strict about the file's end."""

import struct
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType

_MOST_ITEMS = 2**22  # the largest vocabularies have a sixteenth of that
_REMOVED_TYPES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}


class UnknownTypeError(Exception):
    """Has the name of a tensor type that the package doesn't know."""


class Parser(GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(offset + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _require(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(f"it is cut short: it has {len(self.data):,} bytes, and needs {end:,}")

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Reads an array as one part. The package makes one of each item, which takes seconds."""
        if self.byte_order != "I":
            raise ValueError("its byte order is not this machine's")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
        if count > _MOST_ITEMS or kind == GGUFValueType.ARRAY:
            raise ValueError(f"it has an array that is nested, or has over {_MOST_ITEMS:,} items")
        if kind == GGUFValueType.STRING:
            items, end = self._strings(orig_offs + 12, count)
        else:
            items = self._get(orig_offs + 12, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            end = orig_offs + 12 + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        for number in {int(field.parts[4][0]) for field in fields} - {*GGMLQuantizationType}:
            raise UnknownTypeError(_REMOVED_TYPES.get(number, f"number {number}"))
        super()._build_tensors(start_offs, fields)

    def _strings(self, offset: int, count: int) -> tuple[Any, int]:
        data, texts = self.data.data, []
        for _ in range(count):
            start = offset + 8
            offset = start + int.from_bytes(data[offset:start], "little")
            if offset > len(data):
                self._require(offset)
            texts.append(str(data[start:offset], "utf-8", "replace"))
        return np.array(texts, dtype=object), offset
