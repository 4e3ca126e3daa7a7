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
