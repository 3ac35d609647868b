"""Builds the scripted libnvidia-ml.so.1, and writes the scripts that it answers from."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

SOURCE = Path(__file__).with_name("scripted_nvml.c")
# A shell command that ends once the work has been seen. It needs `Script.log_calls()`.
FIRST_READING = shlex.join([sys.executable, "-S", str(SOURCE.with_name("first_reading.py"))])

# Figures as nvidia-smi reports them for these cards; the load is made up.
L4 = {
    "name": "NVIDIA L4",
    "capability": "8.9",
    "total_mib": 23034,
    "reserved_mib": 556,
    "used_mib": 9000,
    "utilization": 80,
    "memory_activity": 35,
    "power_w": 60,
    "power_limit_w": 72,
    "energy_j": "ramp 500000 60",
    "temperature": 61,
    "sm_clock": 2040,
    "memory_clock": 6251,
    "reasons": 0,
    "ecc_corrected": 0,
    "ecc_uncorrected": 0,
    "processes": "",
    "xids": "",
    "default_power_limit_w": 72,
    "temperature_margin": 25,
    "remapped_rows": 0,
    "field230": 0,
    "pcie_width": 16,
    "pcie_generation": 4,
    "pcie_replays": 150,
}
IDLE = {"used_mib": 1, "utilization": 0, "temperature": 33, "temperature_margin": 53}
H100 = L4 | {
    "name": "NVIDIA H100 80GB HBM3",
    "capability": "9.0",
    "total_mib": 81559,
    "reserved_mib": 480,
    "used_mib": 52000,
    "power_w": 560,
    "power_limit_w": 700,
    "energy_j": "ramp 9000000 560",
    "sm_clock": 1980,
    "memory_clock": 2619,
    "mig": 0,
    "fabric": 3,
    "default_power_limit_w": 700,
    "nvlinks": "1 " * 18,
    "gpm": 1,
    **{f"gpm{metric}": value for metric, value in {2: 71, 3: 28, 5: 44, 10: 38, 20: 150, 21: 1800}.items()},
    **{"gpm60": 20000, "gpm61": 21000},
}


def build(folder, without=()):
    """`without` names symbols to leave out, as an older driver does."""
    folder.mkdir(parents=True, exist_ok=True)
    binding = Path(importlib.util.find_spec("pynvml").origin).read_text()
    symbols = set(re.findall(r"_nvmlGetFunctionPointer\(\s*[\"'](\w+)", binding))
    stubs, exports, library = folder / "stubs.c", folder / "exports.map", folder / "libnvidia-ml.so.1"
    stubs.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 3; }}\n" for name in sorted(symbols)))
    exports.write_text(
        "{ global: *; " + ("local: " + "".join(f"{name}; " for name in without) if without else "") + "};"
    )
    flags = ["-shared", "-fPIC", "-O1", "-Wall", f"-Wl,--version-script={exports}"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, "-o", library, SOURCE, stubs], check=True)
    (folder / "libcuda.so.1").symlink_to(library)
    return folder


def uuid_of(index):
    return f"GPU-{index + 1:x}{index:07x}-aaaa-bbbb-cccc-{index:012x}"


class Script:
    """Each change is written at once, and a running driver picks it up."""

    def __init__(self, path, library):
        self.path = path
        self.library = library
        self._subjects = {}
        self.root = path.with_suffix(".root")
        self.write("dev/kmsg", "")
        self.set("sys", epoch=time.time() - 100, driver="580.105.08", cuda=13000, count=0)

    @property
    def environment(self):
        return {
            "LD_LIBRARY_PATH": str(self.library),
            "SCRIPTED_NVML": str(self.path),
            "GPUCAL_SYSTEM_ROOT": str(self.root),
        }

    def write(self, name, text):
        """A file of the scripted node's /sys or /dev."""
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(str(text))
        return self

    def log(self, *lines, age_s=5):
        """Add to the kernel's log, as /dev/kmsg gives it."""
        stamp = int((time.monotonic() - age_s) * 1e6)
        with (self.root / "dev/kmsg").open("a") as file:
            file.writelines(f"4,1,{stamp},-;{line}\n" for line in lines)
        return self

    def gpus(self, count, model=L4, **values):
        for index in range(count):
            identity = {"uuid": uuid_of(index), "pci": f"00000000:{0x10 + index:02X}:00.0"}
            self._subjects[str(index)] = model | identity | values
        return self.set("sys", count=count)

    def mig(self, index, slices_mib):
        """Put a GPU in MIG mode, with a slice of each size."""
        for number, total_mib in enumerate(slices_mib):
            self.set(
                f"{index}.{number}",
                uuid=f"MIG-{index}{number}000000-aaaa-bbbb-cccc-000000000000",
                name=f"NVIDIA H100 80GB HBM3 MIG {total_mib // 1000}gb",
                gpu_instance=number + 1,
                compute_instance=0,
                total_mib=total_mib,
                used_mib=1000 * (number + 1),
                processes="",
            )
        return self.set(index, mig=1, utilization=None)

    def set(self, subject, **values):
        """A value of None removes the key, which makes its calls "not supported"."""
        self._subjects.setdefault(str(subject), {}).update(values)
        lines = (
            f"{name} {key} {value}\n"
            for name, entries in self._subjects.items()
            for key, value in entries.items()
            if value is not None
        )
        draft = self.path.with_suffix(".draft")
        draft.write_bytes("".join(lines).encode(errors="surrogateescape"))
        draft.replace(self.path)
        return self

    def fault(self, subject, function, fault):
        return self.set(subject, **{f"!{function}": fault})

    def log_calls(self):
        """Returns a function that lists the (pid, function) of every call since."""
        log = self.path.with_suffix(".log")
        log.touch()
        self.set("sys", log=log)
        return lambda: [(int(pid), name) for pid, name in map(str.split, log.read_text().splitlines())]
