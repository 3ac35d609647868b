"""The lines of the user's code at which the GPUs idled, each with the fix for its kind of wait."""

from collections.abc import Iterator, Sequence

from gpucal_flow.diagnosis.rules import evidence, regions, settings
from gpucal_flow.diagnosis.rules.evidence import SETTLED_S, TimeSpan
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.idle_lines import KIND_LABELS, IdleLine
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.training import CHECKPOINT
from gpucal_flow.util.wording import duration, unit_of_work

MAX_FINDINGS = 3
# A line is worth a note from the first share of the run and time, and a warning from either of the other pairs.
_NOTED, _WASTED = (0.1, 2.0), ((0.25, 5.0), (0.1, 600.0))
# Every program imports, and that cannot be moved to another step.
_MIN_IMPORT_S = 30.0

_ACTIONS = {
    "download": "Fetch the next items on threads while the GPU works, or in an earlier {unit} without a GPU. "
    "Send results and logs in batches, in the background.",
    "disk": "Read ahead on a thread or in DataLoader workers, from a local disk, and only the columns that you need.",
    "decode": "Decode in DataLoader workers or a pool while the GPU works, or in an earlier {unit} without a GPU.",
    "tokenize": "Tokenise in DataLoader workers while the GPU works, or in an earlier {unit} without a GPU.",
    "load-model": "Keep the weights as safetensors on a local disk or in the image, and load them only once. "
    "If the line loads data, read ahead on a thread or in DataLoader workers.",
    "compile": "Keep the compiler's cache between runs (TORCHINDUCTOR_CACHE_DIR, JAX_COMPILATION_CACHE_DIR), "
    "and pad inputs to a few shapes so that it does not compile again.",
    "save": "Write less often and in larger pieces, or on a background thread while the GPU goes on.",
    "import": "Import only what this {unit} needs, from packages on a local disk with their bytecode compiled.",
    "loader": "Give the DataLoader more workers (num_workers) and the CPUs for them, or make each item cheaper.",
    "workers": "Hand the workers their next items before the GPU needs them, and add workers if CPUs are free.",
    "subprocess": "Run that command in a {unit} without a GPU, or start it early and let the GPU work meanwhile.",
    "sleep": "Remove the sleep, or do the waiting in a {unit} without a GPU.",
    "copy": "Keep the data on the GPU, or copy it in large pieces from pinned memory with non_blocking=True.",
    "launch": "The GPU runs its kernels faster than Python launches them. Use larger batches, or compile the model.",
    "cpu": "Vectorise it, run it in workers while the GPU works, or move it to a {unit} without a GPU.",
}
# By a line's kind, the findings whose action is the more exact, the best first.
_BETTER_ADVICE = {
    "loader": ("input-bound", "loader-workers", "loader-prefetch"),
    "load-model": ("model-reloaded",),
    "copy": ("pin-memory",),
    "launch": ("batch-of-one", "torch-compile"),
}


def idle_line(recording: Recording, found: Sequence[Finding] = ()) -> Iterator[Finding]:
    """`found` has the other rules' findings, whose advice joins a line that it concerns."""
    is_settled = recording.state != "running" or recording.duration_s >= SETTLED_S
    for line in notable_lines(recording):
        seconds, share = _seconds(line), _seconds(line) / recording.duration_s
        is_waste = any(share >= min_share and seconds >= min_s for min_share, min_s in _WASTED)
        yield Finding(
            "idle-line",
            "warn" if is_waste and is_settled and evidence.is_the_tasks(recording) else "info",
            f"{line.place} kept the GPU{'s' * (line.idle_gpu_s > 1.5 * seconds)} idle for {duration(seconds)}",
            f"That is {share:.0%} of the run. {_what(line)}",
            _action(line, recording, found),
            "code",
            evidence={"file": line.file, "line": line.line, "kind": line.kind, "share": round(share, 3)},
            topic="usage",
            lost_gpu_s=line.idle_gpu_s,
        )


def notable_lines(recording: Recording) -> list[IdleLine]:
    """Those that get a finding."""
    if not recording.duration_s or (recording.training and recording.training.set_up.device == "cpu"):
        return []  # a model that was left on the CPU is the cause, at whichever line it runs
    min_s = max(_NOTED[0] * recording.duration_s, _NOTED[1])
    lines = [
        line
        for line in recording.idle_lines
        if _seconds(line) >= max(min_s, _MIN_IMPORT_S if line.kind == "import" else 0)
        and (line.kind != "launch" or evidence.working_devices(recording))
    ]
    return lines[:MAX_FINDINGS]


def is_explained(span: TimeSpan, recording: Recording) -> bool:
    """Whether lines with findings account for most of a time in which the GPUs idled."""

    def within_s(line: IdleLine) -> float:
        return sum(max(min(end_s, span.end_s) - max(start_s, span.start_s), 0) for start_s, end_s in line.spans_s)

    return 2 * sum(min(within_s(line), _seconds(line)) for line in notable_lines(recording)) > span.length_s


def _seconds(line: IdleLine) -> float:
    return line.idle_gpu_s if line.idle_s is None else line.idle_s


def _what(line: IdleLine) -> str:
    where = "At the top level" if line.function == "<module>" else f"In {line.function}"
    what = KIND_LABELS.get(line.kind, line.kind) + (f", in {line.call}" if line.call else "")
    waiter = f"{line.waited_at} waited for it. " if line.waited_at else ""
    return f"{waiter}{where} ({what})" + (f": {line.text}" if line.text else ".")


def _action(line: IdleLine, recording: Recording, found: Sequence[Finding]) -> str | None:
    # Advice to move a line into workers does not suit one that is in a loader or a worker already.
    kind = line.waited_for if line.waited_for == "loader" else line.kind
    if line.waited_for == "workers" and line.kind in ("disk", "decode", "tokenize"):
        kind = "workers"
    on_the_set_up = settings.advice(recording.training.set_up) if recording.training else []
    actions = {finding.id: finding.action for finding in (*on_the_set_up, *found)}
    if action := next(filter(None, map(actions.get, _BETTER_ADVICE.get(kind, ()))), None):
        return action
    if kind == "save" and regions.named(recording, CHECKPOINT):
        return regions.action_for(CHECKPOINT, recording)
    return _ACTIONS.get(kind, _ACTIONS["cpu"]).format(unit=unit_of_work(recording.context))
