"""Keeps `torch.compile` from tracing our Python versions of torch's C++ classes."""

import types
from typing import TypeVar

from torch._C._dynamo import eval_frame

T = TypeVar("T", bound=type)


def never_traced(cls: T) -> T:
    """Like `torch.compiler.disable` on each method, without its seconds to import Dynamo."""
    skip = eval_frame._FrameAction.SKIP
    for method in vars(cls).values():
        if isinstance(method, types.FunctionType):
            vars(method)["_torchdynamo_disable"] = True
            eval_frame.set_code_exec_strategy(
                method.__code__, eval_frame._FrameExecStrategy(skip, skip)
            )
    return cls
