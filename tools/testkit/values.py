"""Values that must arrive in another process exactly as they left."""

import collections
import dataclasses

import numpy as np
import torch

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Record:
    name: str
    weights: torch.Tensor


def awkward_values():
    return [
        *(None, True, 2**100, -0.0, "é\udc80", b"", bytearray(b"ab")),
        *((1, (2,)), {1, 2}, frozenset("a"), {(1, 2): [3]}, Point(1, 2)),
        *(torch.float16, torch.Size([2]), np.float32(1.5), ValueError),
        np.arange(12, dtype=np.int16).reshape(3, 4),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.arange(10)[::3],
        torch.tensor(2.5),
        torch.empty(0, 3),
        torch.arange(6.0).view(2, 3).T.bfloat16(),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(2, requires_grad=True),
        torch.nn.Parameter(torch.ones(2)),
        torch.eye(2).to_sparse(),
        Record("a", torch.ones(3, dtype=torch.float16)),
        {"nested": [torch.arange(3), (torch.tensor(True),)]},
    ]


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert actual.requires_grad == expected.requires_grad
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, Record):
        assert_identical(vars(actual), vars(expected))
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        assert actual == expected


class Quit(BaseException):
    pass


def throw(kind, *_):
    raise kind("on purpose")


class Unpicklable:
    """Pickling it raises `kind`."""

    def __init__(self, kind):
        self.kind = kind

    def __reduce__(self):
        throw(self.kind)


class Unloadable(Unpicklable):
    """Unpickling it raises `kind`."""

    def __reduce__(self):
        return throw, (self.kind,)


class _TouchyClass(type):
    __hash__ = type.__hash__

    def __eq__(cls, other):
        throw(SystemExit)


class Touchy(metaclass=_TouchyClass):
    """It can be pickled, and nothing else."""

    def _throw(self, *_):
        throw(SystemExit)

    __eq__ = __bool__ = __len__ = __iter__ = __str__ = __repr__ = _throw


class Tagged(torch.Tensor):
    pass


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def freed(tensor):
    """As FSDP leaves the parameters that it has sharded."""
    tensor.untyped_storage().resize_(0)
    return tensor


def odd_tensors():
    """Each can be sent, though its bytes in memory are not simply its values."""
    return [
        torch.tensor([1 + 2j, 3 - 4j]).conj().imag,
        torch.nn.Parameter(torch.tensor([1 + 2j]).conj()),
        torch.ones(1).expand(3, 2),
        torch.arange(10)[3:9:2],
        torch.empty(2, 0).T,
        torch.ones(2, device="meta"),
        torch.eye(2).to_sparse_csr(),
        torch.quantize_per_tensor(torch.ones(2), 0.5, 1, torch.qint8),
        torch.ones(2).as_subclass(Tagged),
    ]
