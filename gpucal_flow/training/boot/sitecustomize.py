"""Runs at the start of every Python that a profiled task starts, however old: hence no function in here."""

import os
import sys

if __name__ == "sitecustomize":
    try:
        if sys.version_info >= (3, 10):  # noqa: UP036
            __import__("gpucal_import_watch").report_once_torch_loads()
    finally:
        # Step aside for the sitecustomize that we hid. With none, site.py expects this ImportError.
        sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]  # noqa: PTH120
        _ours = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to
        __import__("sitecustomize")
