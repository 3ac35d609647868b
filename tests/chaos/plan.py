"""Turns a seed into the plan of one run: who hosts the work, what the work does, and what goes wrong when."""

import errno
import random
from dataclasses import dataclass, replace
from typing import NamedTuple

from tests.chaos.work import ACTS, TORCH_ACTS
from tests.support.driver import H100, L4

POLLED = [
    *(f"nvmlDeviceGet{name}" for name in ("PowerUsage", "MemoryInfo_v2", "TemperatureV", "ClockInfo", "Samples")),
    *("nvmlDeviceGetPowerUsage", "nvmlDeviceGetUtilizationRates", "nvmlDeviceGetCurrentClocksEventReasons", "*"),
]
SELDOM = [
    *(f"nvmlDeviceGet{name}" for name in ("UUID", "Name", "HandleByIndex_v2", "MigMode", "FanSpeed", "RemappedRows")),
    *(f"nvmlDeviceGet{name}" for name in ("TotalEnergyConsumption", "TotalEccErrors", "ComputeRunningProcesses_v3")),
    *("nvmlDeviceGetNvLinkState", "nvmlDeviceRegisterEvents", "nvmlGpmSampleGet", "nvmlGpmMetricsGet"),
]
OF_THE_DRIVER = ["nvmlInitWithFlags", "nvmlDeviceGetCount_v2", "nvmlEventSetCreate", "nvmlEventSetWait_v2", "*"]
ERRORS = [1, 2, 3, 4, 6, 7, 9, 10, 15, 16, 18, 20, 27, 999, 12345]
# -1 arrives as all ones, which is how NVML says "not available" where it does not fail.
NONSENSE = {
    "utilization": [255, -1],
    "memory_activity": [101, 65535],
    "used_mib": [-1],
    "total_mib": [-1, 0],
    "reserved_mib": [-1],
    "power_w": [-0.001, 65535],
    "power_limit_w": [-0.001],
    "default_power_limit_w": [-0.001],
    "temperature": [-1, 511],
    "sm_clock": [-1, 65535],
    "fan": [-1],
    "gpm2": ["nan", "inf", 1e30],
    "energy_j": [-1],
    "ecc_corrected": [-1],
    "ecc_uncorrected": [-1],
    "pcie_replays": [-1],
    "pcie_width": [-1],
    "remapped_rows": [-1],
    "reasons": [-1],
}
RESET = {"energy_j": "ramp 0 60", "ecc_corrected": 0, "ecc_uncorrected": 0, "pcie_replays": 0}
FATAL = ["SIGTERM", "SIGINT", "SIGHUP", "SIGKILL"]
ENDINGS = {"return": 10, "exit": 3, "raise": 2, "raise-unprintable": 1, "os-exit": 1, "segfault": 1, "exec": 1}
LAUNCHES = {
    "plainly": 10,
    "ignoring SIGCHLD": 1,
    "as a subreaper": 2,
    "without stdin": 1,
    "with a full stderr": 2,
    "with stderr a pipe": 2,
    "with stderr a terminal": 2,
    "from a script with no #!": 1,
}
# Metaflow would end the task twice, or has children, descriptors and a process group of its own.
NOT_UNDER_METAFLOW = {
    *("fork-and-unwind", "reap-every-child", "watch-for-dead-workers"),
    *("close-every-descriptor", "catch-a-group-signal"),
}
# With or without gpucal, a fork that lingers would be waited for, heard from or signalled.
NOT_WITH_A_LINGERING_FORK = {"reap-every-child", "watch-for-dead-workers", "catch-a-group-signal", "as a subreaper"}
TORCH_SHARE = 0.1


class Step(NamedTuple):
    """`kind` names a method of Trial."""

    kind: str
    arguments: tuple = ()


@dataclass(frozen=True)
class Plan:
    seed: int
    host: str
    """"profile", "run" or "metaflow"."""
    gpus: list[dict]
    interval_s: float
    has_samples: bool
    launch: str
    """One of LAUNCHES."""
    before: list[Step]
    during: list[Step]
    ending: Step

    @property
    def has_hangs(self):
        """Its GPUs idle and each of its pauses counts as a hang, so that its stacks are read amid the faults.

        The watchdog then has a file of /proc open much of the time, which work that closes every descriptor would
        notice: see "What the work can still notice" in docs/faults.md.
        """
        return self.seed % 5 == 3 and Step("act", ("close-every-descriptor",)) not in self.before + self.during

    @property
    def is_live(self):
        return self.host == "profile" and self.seed % 3 > 0


def plan_for(seed):
    dice = random.Random(seed)
    host = weighted(dice, {"profile": 52, "run": 45, "metaflow": 3})
    model = dice.choice([L4, H100])
    gpus = [_gpu(model, index) for index in range(dice.choice([1, 2, 2, 4]))]
    before, during = [], []
    for _ in range(dice.randint(2, 6)):
        begin, end = _fault(dice, len(gpus))
        at = dice.randint(0, len(during))
        if end and dice.random() < 0.6:
            during.insert(dice.randint(at, len(during)), end)
        if begin.kind in ("script", "storage") and dice.random() < 0.3:
            before.append(begin)
        else:
            during.insert(at, begin)
    launch = "plainly" if host == "metaflow" else weighted(dice, LAUNCHES)
    possible = [n for n in ACTS if n not in TORCH_ACTS and not (host == "metaflow" and n in NOT_UNDER_METAFLOW)]
    acts = dice.choices(possible, k=dice.randint(1, 6))
    if NOT_WITH_A_LINGERING_FORK & {*acts, launch}:
        acts = [name for name in acts if name != "fork-and-linger"]
    for name in acts + ["write-to-stderr"] * launch.startswith("with stderr"):
        during.insert(dice.randint(0, len(during)), Step("act", (name,)))
    if dice.random() < TORCH_SHARE:  # last, because a fork of a process that has used torch may hang
        during.append(Step("act", (dice.choice(list(TORCH_ACTS)),)))
    paced = [Step("await_readings")] if dice.random() < 0.85 else []
    for step in during:
        paced += [step, Step("pause", (dice.choice([0, 0.02, 0.15, 0.3, 0.6]),))]
    ending = Step("end", (weighted(dice, ENDINGS),))
    if dice.random() < 0.18:
        name = dice.choice(FATAL)
        ending = Step("kill", (name, "work" if host == "metaflow" or dice.random() < 0.3 else "host"))
    interval_s, has_samples = dice.choice([0.02, 0.05, 0.05, 0.1, 1.0]), dice.random() < 0.6
    plan = Plan(seed, host, gpus, interval_s, has_samples, launch, before, paced, ending)
    return replace(plan, gpus=[gpu | {"utilization": 1 + n} for n, gpu in enumerate(gpus)]) if plan.has_hangs else plan


def weighted(dice, weights):
    return dice.choices(list(weights), list(weights.values()))[0]


def _gpu(model, index):
    """No true value is zero, and no two GPUs share one, so a made-up or misplaced number shows."""
    varied = ("used_mib", "memory_activity", "power_w", "power_limit_w", "temperature", "sm_clock", "memory_clock")
    own = {"utilization": f"square {40 + index} {90 + index} 0.7 0.5", "fan": 50 + index, "processes": "0:700"}
    counters = {"energy_j": "ramp 500000 60", "ecc_corrected": 40, "ecc_uncorrected": 2}
    return model | {key: model[key] + index for key in varied} | own | counters


def _fault(dice, gpu_count):
    """Returns the step that begins it and, if it lasts, the one that ends it."""
    gpu = dice.randrange(gpu_count)
    weights = {"call": 10, "nonsense": 4, "reset": 2, "jump": 2, "freeze": 2, "kill": 2, "storage": 4}
    match weighted(dice, weights):
        case "call":
            subject, names = dice.choice([(gpu, POLLED)] * 4 + [(gpu, SELDOM), ("sys", OF_THE_DRIVER)])
            key = f"!{dice.choice(names)}"
            fault = weighted(
                dice, {f"error {dice.choice(ERRORS)}": 5, "hang": 2, "sleep 0.2": 1, "exit": 1, "crash": 1}
            )
            fault += " once" if dice.random() < 0.25 else ""
            return Step("script", (subject, {key: fault})), Step("mend", (subject, key))
        case "nonsense":
            key = dice.choice(list(NONSENSE))
            return Step("script", (gpu, {key: dice.choice(NONSENSE[key])})), Step("mend", (gpu, key))
        case "reset":
            return Step("reset", (gpu,)), None
        case "jump":
            return Step("jump", (dice.choice([-1, 1]) * dice.choice([2, 3600, 86400 * 400]),)), None
        case "freeze":
            return Step("freeze", (dice.choice(["all", "all", "host", "sampler"]), dice.choice([0.3, 1, 2]))), None
        case "kill":
            if dice.random() < 0.2:
                return Step("kill_keeper"), None
            return Step("kill_sampler", (dice.choice(["SIGKILL", "SIGKILL", "SIGTERM", "SIGINT"]),)), None
        case _:
            error = dice.choice([errno.ENOSPC, errno.EIO, errno.EROFS, errno.ESTALE])
            state = weighted(dice, {(error, 0): 6, (0, dice.choice([50, 400])): 4, (0, -1): 1})
            return Step("storage", state), Step("storage", (0, 0))
