"""Runs at the start of every Python that has this folder on its path, however old: hence no function in here."""

import os
import sys

if __name__ == "sitecustomize":
    try:
        _role, _had_one, _path = os.environ.pop("GPUCAL_RESTORE_PATH", "").partition("=")
        if _role == "launcher":
            os.environ["GPUCAL_RESTORE_PATH"] = "work" + _had_one + _path
        elif _role and _had_one:
            os.environ["PYTHONPATH"] = _path
        elif _role:
            os.environ.pop("PYTHONPATH", None)
        if sys.version_info >= (3, 10):  # noqa: UP036
            sys.path.insert(0, os.path.dirname(__file__))  # noqa: PTH120 - this copy knows where the package is
            __import__("gpucal_import_watch").follow()
    finally:
        # Step aside for the sitecustomize that we hid. With none, site.py expects this ImportError.
        sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]  # noqa: PTH120
        _ours = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to
        __import__("sitecustomize")
