"""Ctrl-C at a chosen bytecode, so that a test can try every one in turn."""

import contextlib
import dis
import functools
import gc
import itertools
import sys
import threading

_tracing, _counting = set(), threading.Lock()


@contextlib.contextmanager
def _without_collection():
    """Other objects' finalisers are not under test. The switch is shared by all threads."""
    with _counting:
        _tracing.add(threading.get_ident())
        gc.disable()
    try:
        yield
    finally:
        with _counting:
            _tracing.remove(threading.get_ident())
            if not _tracing:
                gc.enable()


@_without_collection()
def interrupt_at(step, call):
    """Calls `call()`, and raises KeyboardInterrupt before its `step`-th bytecode, counted from 0.

    Returns whether it got that far. If so, the interrupt must have come out of the call.
    """
    steps, is_raised = itertools.count(), False

    def trace(frame, event, _):
        nonlocal is_raised
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        is_open = event == "opcode" and frame.f_lasti not in _out_of_reach(frame.f_code)
        if is_open and next(steps) == step:
            is_raised = True
            raise KeyboardInterrupt  # which also ends the tracing
        return trace

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        call()
    except KeyboardInterrupt:
        assert is_raised
        return True
    finally:
        sys.settrace(before)
    assert not is_raised, f"the interrupt at bytecode {step} was swallowed"
    return False


@functools.cache
def _out_of_reach(code):
    """Where CPython never runs a signal handler, since no program could cope with one there:
    on the way into an `except` clause, and from the end of a `with` block to its `__exit__`.
    """
    instructions = list(dis.get_instructions(code))
    names = [each.opname for each in instructions]
    offsets = set()
    for index, each in enumerate(instructions):
        if each.opname in ("PUSH_EXC_INFO", "WITH_EXCEPT_START", "POP_EXCEPT", "RERAISE", "NOP"):
            offsets.add(each.offset)
        three = instructions[index : index + 3]
        if [(i.opname, i.argval) for i in three] == [("LOAD_CONST", None)] * 3:
            start = index - (names[index - 1] == "SWAP")
            end = index + (5 if "PRECALL" in names[index + 3 : index + 4] else 4)
            offsets.update(i.offset for i in instructions[start:end])
    return offsets
