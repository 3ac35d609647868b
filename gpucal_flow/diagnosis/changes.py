"""What differs between two runs, other than how they did."""

from collections import Counter
from dataclasses import asdict, dataclass

from gpucal_flow.record.model import Recording
from gpucal_flow.record.ownership import task_devices


@dataclass(frozen=True)
class Change:
    """Field names are the stored keys."""

    key: str
    before: str
    after: str


def changes(before: Recording, after: Recording) -> list[Change]:
    """What only one run recorded is not known to have changed."""
    old, new = _facts(before), _facts(after)
    return [Change(key, value, new[key]) for key, value in old.items() if new.get(key, value) != value]


def _facts(recording: Recording) -> dict[str, str]:
    devices = task_devices(recording)
    models = Counter(device.name for device in devices)
    set_up = asdict(recording.training.set_up) if recording.training else {}
    facts = {
        **{name: value for name, value in set_up.items() if name != "places"},
        "gpu": ", ".join(sorted(filter(None, models))) or None,
        "gpu_count": len(devices) or None,
        "cpu_limit_cores": recording.host.cpu_limit_cores,
        "git_commit": recording.context.git_commit,
        "image": recording.context.image,
        "driver": recording.driver.version,
        "cuda": recording.driver.cuda_version,
        **{name: version for name, version in recording.software.items() if name != "fingerprint"},
    }
    return {key: f"{v:g}" if isinstance(v, float) else str(v) for key, v in facts.items() if v is not None}
