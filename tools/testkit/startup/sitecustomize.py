"""Makes the hundreds of Python processes that the tests start cheaper to start and to end.

Importing torch or transformers makes about a million objects that live until exit. The garbage
collector would walk them many times for nothing, so it pauses meanwhile, and skips them afterwards.
"""

import atexit
import gc
import importlib.machinery
import sys

_LARGE = {"torch", "torch._dynamo", "transformers"}


def _without_collections(execute):
    def wrapped(module):
        if not gc.isenabled():
            return execute(module)
        gc.disable()
        try:
            return execute(module)
        finally:
            gc.freeze()
            gc.enable()

    return wrapped


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name in _LARGE and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            spec.loader.exec_module = _without_collections(spec.loader.exec_module)
            return spec
        return None


def _unfreeze_for_triton():
    """Its C++ bindings print a long report of any objects that are left at exit."""
    if "triton" in sys.modules:
        gc.unfreeze()


sys.meta_path.insert(0, _Finder)
atexit.register(_unfreeze_for_triton)
