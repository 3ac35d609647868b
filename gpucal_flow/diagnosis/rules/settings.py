"""Advice on how the training is set up, whether that was observed or read from its source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpucal_flow.diagnosis.rules import evidence
from gpucal_flow.diagnosis.rules.setting_text import argument
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.set_up import SetUp
from gpucal_flow.sizing.advice.host_usage import WELL_FED_SHARE, loader_cpus

SUGGESTED_WORKERS = 4
# From here, Adam's state and the gradients take 12 GB that every rank holds a copy of.
_LARGE_MODEL = 1e9
# TF32 and bf16 came with Ampere.
_AMPERE = 8.0
# Compiling takes a minute or so, and usually gains a tenth to a third.
_WORTH_COMPILING_S = 600.0


@dataclass(frozen=True)
class _SettingAdvice:
    id: str
    setting: str
    applies: Callable[[SetUp], object]
    title: str
    message: str
    action: Callable[[SetUp], str]
    matters_with: tuple[str, ...] = ()
    """The findings that make it a warning."""
    needs_ampere: bool = False


def _by_trainer(plain: str, transformers: str | None = None, lightning: str | None = None) -> Callable[[SetUp], str]:
    return lambda set_up: {"transformers": transformers, "lightning": lightning}.get(set_up.trainer or "") or plain


_LOADER = (
    _SettingAdvice(
        "loader-workers",
        "loader_workers",
        lambda s: s.loader_workers is not None and s.loader_workers < 2,
        "The DataLoader has too few workers",
        "With none, each batch is prepared while the loop waits, and a single one seldom keeps up.",
        lambda s: f"Set {argument(s, 'loader_workers', SUGGESTED_WORKERS, now=s.loader_workers)}.",
        ("input-bound",),
    ),
    _SettingAdvice(
        "persistent-workers",
        "persistent_workers",
        lambda s: s.loader_workers and s.persistent_workers is False,
        "The loader's workers start again at every epoch",
        "Each start forks them and refills their queue.",
        lambda s: f"Set {argument(s, 'persistent_workers', True)}.",
    ),
    _SettingAdvice(
        "loader-prefetch",
        "prefetch_factor",
        lambda s: s.loader_workers and s.prefetch_factor == 1,
        "Each loader worker is only one batch ahead",
        "One slow batch then stops the GPU.",
        lambda s: f"Set {argument(s, 'prefetch_factor', 2, now=1)}.",
        ("input-bound",),
    ),
)
_GPU = (
    _SettingAdvice(
        "pin-memory",
        "pin_memory",
        lambda s: s.pin_memory is False,
        "Batches are not in pinned memory",
        "A copy from pageable memory is slower, and cannot overlap with the GPU's work.",
        lambda s: f"Set {argument(s, 'pin_memory', True)}.",
    ),
    _SettingAdvice(
        "mixed-precision",
        "precision",
        lambda s: s.precision == "fp32",
        "Training runs in fp32",
        "Mixed precision uses the tensor cores and halves the activations. Before Ampere, use fp16 with a GradScaler.",
        _by_trainer(
            'Run the forward pass under torch.autocast("cuda", dtype=torch.bfloat16).',
            "Set bf16=True in TrainingArguments.",
            'Set precision="bf16-mixed" on the Trainer.',
        ),
        ("tensor-cores-idle", "memory-near-limit"),
    ),
    _SettingAdvice(
        "prefer-bf16",
        "precision",
        lambda s: s.precision in ("fp16", "fp16-mixed"),
        "Training runs in fp16",
        "From Ampere on, bf16 is as fast, does not overflow and needs no loss scaling.",
        _by_trainer(
            "Use dtype=torch.bfloat16, and drop the GradScaler.",
            "Set bf16=True in place of fp16=True.",
            'Set precision="bf16-mixed" on the Trainer.',
        ),
        needs_ampere=True,
    ),
    _SettingAdvice(
        "deprecated-amp",
        "deprecated_amp",
        lambda s: s.deprecated_amp,
        "torch.cuda.amp is deprecated",
        "Its autocast and GradScaler have warned since torch 2.4.",
        _by_trainer('Use torch.amp.autocast("cuda") and torch.amp.GradScaler("cuda").'),
    ),
    _SettingAdvice(
        "tf32",
        "tf32",
        lambda s: s.tf32 is False and s.precision == "fp32",
        "fp32 matrix products do not use TF32",
        "From Ampere on, TF32 runs them on the tensor cores, with a 10-bit mantissa.",
        _by_trainer('Call torch.set_float32_matmul_precision("high").', "Set tf32=True in TrainingArguments."),
        ("tensor-cores-idle",),
        needs_ampere=True,
    ),
    _SettingAdvice(
        "cudnn-benchmark",
        "cudnn_benchmark",
        lambda s: s.convolutions and s.cudnn_benchmark is False,
        "cuDNN does not tune its convolutions",
        "It can time its algorithms once for each input size. That is not repeatable bit for bit.",
        _by_trainer(
            "If the input's size is fixed, set torch.backends.cudnn.benchmark = True.",
            lightning="If the input's size is fixed, set benchmark=True on the Trainer.",
        ),
    ),
    _SettingAdvice(
        "torch-compile",
        "compiled",
        lambda s: s.compiled is False,
        "The model is not compiled",
        "Compiling fuses small kernels, at the price of a slower first step.",
        _by_trainer("Try model = torch.compile(model).", "Try torch_compile=True in TrainingArguments."),
    ),
    _SettingAdvice(
        "data-parallel",
        "parallel",
        lambda s: s.parallel == "data-parallel",
        "nn.DataParallel drives every GPU from one process",
        "It copies the model at each step, and its threads share one GIL.",
        _by_trainer(
            "Use DistributedDataParallel, and start the script with torchrun.",
            "Start the script with torchrun, and the Trainer will use DistributedDataParallel.",
            'Set strategy="ddp" on the Trainer.',
        ),
        ("gpu-underused",),
    ),
    _SettingAdvice(
        "gloo-backend",
        "backend",
        lambda s: s.backend == "gloo",
        "Gradients are exchanged through gloo",
        "It takes a GPU's tensors through host memory, and NCCL does not.",
        _by_trainer('Use backend="nccl".', 'Set ddp_backend="nccl" in TrainingArguments.'),
        ("gpu-underused",),
    ),
    _SettingAdvice(
        "shard-model",
        "parallel",
        lambda s: s.parallel == "ddp" and s.world_size != 1 and (s.trainable_parameters or 0) > _LARGE_MODEL,
        "Every rank holds the whole of a large model",
        "DDP repeats the weights, the gradients and the optimizer's state on each GPU.",
        lambda s: f"Shard its {(s.trainable_parameters or 0) / 1e9:.1f}B trained parameters with FSDP or ZeRO.",
        ("memory-near-limit",),
    ),
)
ADVICE = {one.id: one for one in (*_LOADER, *_GPU)}


def advice(set_up: SetUp) -> list[Finding]:
    """The findings on a set-up. All `info`: a setting alone does not show that time is lost."""
    return [
        Finding(
            one.id,
            "info",
            one.title,
            one.message,
            one.action(set_up),
            "code",
            evidence={"setting": one.setting, "place": set_up.places.get(one.setting)},
            topic="usage",
        )
        for one in (_LOADER if set_up.device not in ("cuda", None) else ADVICE.values())
        if one.applies(set_up)
    ]


def observed_advice(recording: Recording, findings: Sequence[Finding]) -> list[Finding]:
    """The advice on the set-up: a warning where the profile shows that it matters, dropped where it does not."""
    if (training := evidence.timed_training(recording) or evidence.timed_inference(recording)) is None:
        return []
    shown = {finding.id: finding for finding in findings if finding.status in ("warn", "info")}
    if not any(f.id == "memory-near-limit" and (f.status, f.blame) == ("warn", "code") for f in findings):
        shown.pop("memory-near-limit", None)  # no setting frees what a neighbour or a preallocation holds
    capabilities = [float(device.compute_capability or 0) for device in task_devices(recording)]
    irrelevant = {one.id for one in _GPU if one.needs_ampere and min(capabilities, default=0) < _AMPERE}
    if training.kind == "inference":  # it makes one pass, and has a rule of its own for precision
        irrelevant |= {*ADVICE} - ({"loader-workers", "loader-prefetch"} if "input-bound" in shown else set())
    if training.phases_s.get("data", 0) < WELL_FED_SHARE * sum(training.phases_s.values()):
        irrelevant |= {one.id for one in _LOADER}
    if training.count * (training.mean_s or 0) < _WORTH_COMPILING_S:
        irrelevant.add("torch-compile")
    if "cpu-throttled" in shown and "input-bound" not in shown:  # more workers would only wait for the quota
        irrelevant.add("loader-workers")
    kept = []
    for finding in advice(training.set_up):
        cause = next((shown[name] for name in ADVICE[finding.id].matters_with if name in shown), None)
        if cause and cause.id == "input-bound" and finding.id == "loader-workers":
            finding = replace(finding, action=cause.action)  # that one has worked the number out
        elif finding.id == "loader-workers":
            cpus = loader_cpus(training, SUGGESTED_WORKERS)
            finding = replace(finding, evidence=finding.evidence | {"suggested_cpus": cpus})
        if finding.id not in irrelevant:
            kept.append(replace(finding, status="warn") if cause else finding)
    return kept
