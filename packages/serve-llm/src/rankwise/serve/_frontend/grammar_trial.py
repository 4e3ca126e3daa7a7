"""A script: compiles the grammar on standard input, and prints what is wrong with it.

A small grammar can make llguidance overflow its stack or run for minutes. Here that costs only this
process, whose limits are tighter than the engine's. It imports nothing of Rankwise, to start fast.
"""

import resource
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 2
_STACK_BYTES = 1024 * 1024


def _try() -> None:
    matcher = LLMatcher(LLTokenizer("byte"), sys.stdin.buffer.read().decode(), log_level=0)
    matcher.compute_bitmask()
    sys.stdout.buffer.write(matcher.get_error().encode())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_try).start()
