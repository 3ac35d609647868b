"""Installed beside `gpucal.pth`, which imports it. It finds the package without the cost of importing it."""

import os
import sys
from importlib.machinery import PathFinder

_package = PathFinder.find_spec("gpucal_flow")
for _folder in (_package and _package.submodule_search_locations) or ():
    _spec = PathFinder.find_spec("gpucal_import_watch", [os.path.join(_folder, "workload", "boot")])  # noqa: PTH118
    if _spec and _spec.loader and _spec.name not in sys.modules:
        sys.modules[_spec.name] = _module = type(sys)(_spec.name)
        _module.__file__ = _spec.origin
        _spec.loader.exec_module(_module)
        _module.follow()
