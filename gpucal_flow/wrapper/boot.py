"""The first code of ours in a container: it unpacks gpucal, or else says why not and becomes the user's command.

It is passed as text to whatever Python the image has, so it must parse on 2.7, and has no annotations.
"""

# mypy: allow-untyped-defs, allow-untyped-calls
# ruff: noqa: PTH118, PTH103, PTH120, PTH123, UP031, BLE001

import json
import os
import signal
import sys

PREFIX = "GPUCAL_BOOT_"
PROBE = "--gpucal-probe"
MIN_PYTHON = (3, 10)


def environment_of(pid):
    """The variables with which a process was started."""
    with open("/proc/%s/environ" % pid, "rb") as file:
        return dict(os.fsdecode(entry).partition("=")[::2] for entry in file.read().split(b"\0") if entry)


def probe():
    """For a shell that seeks a Python: fail if this one is too old, or else print the variables that sh drops."""
    if sys.version_info < MIN_PYTHON:
        sys.exit(1)
    variables = environment_of(os.getppid())
    print(json.dumps({name: variables[name] for name in variables if not (name.isascii() and name.isidentifier())}))


def unpack(ours):
    """Returns the folder that holds the package."""
    if sys.version_info < MIN_PYTHON:
        raise RuntimeError("its Python is %d.%d, and gpucal needs %d.%d or later" % (sys.version_info[:2] + MIN_PYTHON))
    import base64
    import zlib

    if "LC_CTYPE" not in environment_of("self"):  # Python sets it where the locale is C
        os.environ.pop("LC_CTYPE", None)
    os.environ.update(json.loads(ours.get("DROPPED", "{}")))
    text = "".join(ours[name] for name in sorted(ours) if name.isdigit())
    for name, source in json.loads(zlib.decompress(base64.b64decode(text))).items():
        path = os.path.join(ours["FOLDER"], name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            file.write(source)
    return ours["FOLDER"]


def run_unprofiled(command, error):
    sys.stderr.write("gpucal: this container is neither checked nor profiled: %s\n" % error)
    sys.stderr.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


def main(command):
    # The kernel drops a signal for PID 1 that has no handler, and the work must not start in a pod that is ending.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    ours = {name[len(PREFIX) :]: os.environ.pop(name) for name in list(os.environ) if name.startswith(PREFIX)}
    try:
        folder = unpack(ours)
        sys.path.insert(0, folder)
        from gpucal_flow.wrapper.container import prepare

        run = prepare(folder, command)
    except Exception as error:
        run_unprofiled(command, error)
    sys.exit(run())


if __name__ == "__main__":
    probe() if sys.argv[1:] == [PROBE] else main(sys.argv[1:])
