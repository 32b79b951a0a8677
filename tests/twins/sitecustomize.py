"""`pytest --twins` puts this folder on the path of the processes that tests start, and runs this file itself.

The plain-torch twins then stand in for all compiled kernels. Nothing is imported before gtrain asks for it.
"""

import sys
from importlib.machinery import PathFinder

_NAME = "gtrain.kernels.backend"


def _switch(backend):
    backend.compiled = lambda device: False


class _OnImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != _NAME:
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: load(module) or _switch(module)
        return spec


if _NAME in sys.modules:
    _switch(sys.modules[_NAME])
else:
    sys.meta_path.insert(0, _OnImport)
