"""Values as frames of bytes: a tagged header, then one frame of raw memory for each array.

Control messages (`Message`) are msgpack. Users' values are pickled, which keeps their exact types.
Native code handles None, numbers, strings and bytes, and leaves the rest to the functions here.
"""

import functools
import importlib
import io
import marshal
import pickle
import types
from collections.abc import Sequence
from typing import Any, TypeGuard

import cloudpickle
import msgspec
import torch

from rankwise.comm import _native
from rankwise.comm.runtime.messages import Message, Pickle
from rankwise.comm.runtime.platform import own_device
from rankwise.comm.runtime.tensors import (
    DTYPE_CODES,
    DTYPES,
    check_storage,
    memory_of,
    to_plain_memory,
)

Frames = list[Any]

_PICKLE = pickle.PROTO[0]  # the first byte of every pickle, which serves as its tag
_TENSOR, _MESSAGE = b"TM"


class TensorLayout(msgspec.Struct, array_like=True):
    dtype: int
    shape: tuple[int, ...]
    requires_grad: bool
    device: str | None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorLayout":
        device = None if tensor.is_cpu else tensor.device.type
        return cls(DTYPE_CODES[tensor.dtype], tuple(tensor.shape), tensor.requires_grad, device)

    def restore(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.device:
            tensor = tensor.to(self._destination())
        return tensor.requires_grad_() if self.requires_grad else tensor

    def empty(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=DTYPES[self.dtype], device=self._destination())

    def _destination(self) -> torch.device | str:
        """This process's device of the same type as the sender's, or else the CPU."""
        if not (self.device and torch.get_device_module(self.device).is_available()):
            return "cpu"
        return (own_device() if self.device == "cuda" else None) or self.device


class _BorrowedFrames(list[Any]):
    """Frames that point into tensors' memory. The list keeps the tensors alive."""

    __slots__ = ("tensors",)
    tensors: list[torch.Tensor]


_encode_layout = msgspec.msgpack.Encoder().encode
_decode_layout = msgspec.msgpack.Decoder(TensorLayout).decode


def _encode_object(value: object) -> Frames:
    frames = _BorrowedFrames((b"",))
    frames.tensors = []
    if is_dense(value):
        layout, memory = _split_tensor(value, frames)
        frames[:] = b"T" + _encode_layout(layout), memory
    elif isinstance(value, Message):
        body = msgspec.msgpack.encode(value, enc_hook=functools.partial(_encode_field, frames))
        frames[0] = _message_tag(type(value)) + body
    else:
        head = io.BytesIO()
        _Pickler(head, frames).dump(value)
        frames[0] = head.getvalue()
    return frames


def _decode_object(frames: Sequence[bytearray]) -> Any:
    head = frames[0]
    if head[0] == _PICKLE:
        return pickle.loads(head) if len(frames) == 1 else pickle.loads(head, buffers=frames[1:])
    if head[0] == _TENSOR:
        return _build_tensor(_decode_layout(head[1:]), frames[1])
    name, _, body = head[1:].partition(b" ")
    hook = functools.partial(_decode_field, frames)
    return msgspec.msgpack.decode(body, type=_message_class(bytes(name)), dec_hook=hook)


_native.set_codec(_encode_object, _decode_object)
encode, decode = _native.encode, _native.decode


def holds(frames: Sequence[bytearray], cls: type[Message]) -> bool:
    """Whether the frames decode to a `cls`, without decoding them."""
    return frames[0].startswith(_message_tag(cls))


def snapshot(frames: Frames) -> list[bytearray]:
    """A copy that owns its memory."""
    return [bytearray(frame) for frame in frames]


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    """Whether the value is a tensor that its dtype, shape and bytes describe in full."""
    return (
        type(value) is torch.Tensor
        and value.layout is torch.strided
        and value.dtype in DTYPE_CODES
        and not (value.is_meta or value.is_nested or value.__dict__)
    )


def _split_tensor(tensor: torch.Tensor, frames: _BorrowedFrames) -> tuple[TensorLayout, memoryview]:
    check_storage(tensor)
    plain = to_plain_memory(tensor)
    frames.tensors.append(plain)
    return TensorLayout.of(tensor), memory_of(plain)


def _build_tensor(layout: TensorLayout, memory: bytearray) -> torch.Tensor:
    dtype = DTYPES[layout.dtype]
    if not memory:
        tensor = torch.empty(layout.shape, dtype=dtype, device="cpu")
    else:
        tensor = torch.frombuffer(memory, dtype=dtype)
        if len(layout.shape) != 1:
            tensor.resize_(layout.shape)  # not a view, which would restrict in-place changes
    return layout.restore(tensor)


def _unpickle_tensor(layout: bytes, memory: bytearray) -> torch.Tensor:
    return _build_tensor(_decode_layout(layout), memory)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, head: io.BytesIO, frames: _BorrowedFrames) -> None:
        super().__init__(head, 5, functools.partial(_add_buffer, frames))
        self._frames = frames

    def reducer_override(self, value: object) -> Any:
        if is_dense(value):
            layout, memory = _split_tensor(value, self._frames)
            return _unpickle_tensor, (_encode_layout(layout), pickle.PickleBuffer(memory))
        if type(value) is types.CodeType:  # cloudpickle would drop the file name from tracebacks
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _add_buffer(frames: Frames, buffer: pickle.PickleBuffer) -> None:
    frames.append(buffer.raw())


def _encode_field(frames: _BorrowedFrames, field: object) -> tuple[int, bytes] | bytes:
    if isinstance(field, Pickle):
        return bytes(field)
    if not isinstance(field, torch.Tensor):
        raise TypeError(f"a control message can't hold a {type(field).__name__}")
    layout, memory = _split_tensor(field, frames)
    frames.append(memory)
    return len(frames) - 1, _encode_layout(layout)


def _decode_field(frames: Sequence[bytearray], kind: type, field: Any) -> object:
    return Pickle(field) if kind is Pickle else _unpickle_tensor(field[1], frames[field[0]])


@functools.cache
def _message_tag(cls: type) -> bytes:
    return bytes([_MESSAGE]) + f"{cls.__module__}:{cls.__name__} ".encode()


@functools.cache
def _message_class(name: bytes) -> Any:
    module, _, cls = name.decode().partition(":")
    return getattr(importlib.import_module(module), cls)
