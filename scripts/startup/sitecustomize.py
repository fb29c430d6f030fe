"""Makes the processes that the tests start import torch sooner. scripts/test puts this folder on ``PYTHONPATH``.

The garbage collector takes a quarter of such a process's start: it walks through the libraries again and again while
they load, and once more at the exit. What a script makes after its imports is collected as usual.
"""

import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

LARGE = ("torch", "torchmetrics")


class UncollectedLoader(SourceFileLoader):
    def exec_module(self, module):
        was_on = gc.isenabled()
        gc.disable()
        try:
            super().exec_module(module)
            gc.freeze()
        finally:
            if was_on:
                gc.enable()


class LargeLibraryFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name in LARGE else None
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = UncollectedLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, LargeLibraryFinder)
