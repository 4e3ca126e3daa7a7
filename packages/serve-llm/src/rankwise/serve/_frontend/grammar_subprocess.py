"""A script: compiles the grammar on standard input, and prints what is wrong with it.

Its argument is the seconds of CPU that this may take.

A small grammar can make llguidance overflow its stack or run for minutes. Here that costs only this
process, whose limits are tighter than the engine's. It imports nothing of Rankwise, to start fast.
"""

import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 1024 * 1024


def _compile() -> None:
    matcher = LLMatcher(LLTokenizer("byte"), sys.stdin.buffer.read().decode(), log_level=0)
    matcher.compute_bitmask()
    sys.stdout.buffer.write(matcher.get_error().encode())


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile).start()
