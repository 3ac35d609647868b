"""What an inference loop wastes: padding, a graph that nobody uses, fp32, single items, and loading its model again."""

from collections.abc import Iterator

from gpucal_flow.diagnosis.rules import evidence
from gpucal_flow.diagnosis.rules.setting_text import at, batch_size_change
from gpucal_flow.model.findings import Evidence, Finding, Status
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.training import Training
from gpucal_flow.sizing.advice.gpu_memory import fullest_share
from gpucal_flow.util.wording import brief, counted

# Texts that are sorted by length are padded by a tenth or two.
_PADDING_SHARE = 1 / 3
# Of the GPU's memory. A batch of this size would still fit if all that is in use grew with it.
_SPARE_MEMORY_SHARE, _MAX_SUGGESTED_BATCH = 0.5, 32
# Of the loop's time.
_RELOAD_SHARE = 0.2
# bf16 came with Ampere.
_AMPERE = 8.0


def padding_waste(recording: Recording) -> Iterator[Finding]:
    training = evidence.timed_inference(recording)
    if not training or not (seen := training.inference) or (share := seen.padding_share or 0) < _PADDING_SHARE:
        return
    message = "The model computes on padding as on real tokens, so the GPU reads busy all the same."
    action = "Sort the texts by their number of tokens before batching them."
    if training.set_up.trainer == "sentence-transformers":
        action = "encode() sorts within each call, so give it more texts at once, or lower max_seq_length."
    if seen.padded_length:
        message = f"Every batch was padded to {seen.padded_length:,} tokens. {message}"
        action = f'Pad each batch only to its own longest text (padding=True, not "max_length"). {action}'
    # Only the prefill is sure to cost in proportion to the prompts' length.
    padded_s = seen.generation.prefill_s if seen.generation else training.phases_s.get("forward", 0) * training.count
    is_much = share * padded_s >= _PADDING_SHARE / 2 * training.count * (training.mean_s or 0)
    yield _finding(
        "padding-waste",
        "warn" if is_much or not seen.generation else "info",
        f"{share:.0%} of the input tokens were padding",
        message,
        action,
        {"padding_share": share, "padded_length": seen.padded_length, "place": seen.place},
        share * padded_s * evidence.gpus_kept_waiting(recording),
    )


def autograd_on(recording: Recording) -> Iterator[Finding]:
    training = evidence.timed_inference(recording)
    if training and training.set_up.autograd:
        yield _finding(
            "autograd-on",
            "warn",
            "Inference ran with autograd on",
            "The model kept every layer's activations for a backward pass that never came.",
            f"Call the model under torch.inference_mode(){at(training.set_up, 'autograd')}.",
            {"place": training.set_up.places.get("autograd")},
        )


def fp32_inference(recording: Recording) -> Iterator[Finding]:
    """A warning only where the model's calls are most of the time, since 16 bits change the results a little."""
    training = evidence.timed_inference(recording)
    if not training or (training.set_up.precision, training.set_up.device) != ("fp32", "cuda"):
        return
    capability = min((float(device.compute_capability or 0) for device in task_devices(recording)), default=0)
    dtype = "torch.bfloat16" if capability >= _AMPERE else "torch.float16"
    busy_pct = evidence.mean_of(evidence.working_devices(recording), "utilization_pct") or 0
    yield _finding(
        "fp32-inference",
        "warn" if _share(training, "forward") > 0.5 and busy_pct > 50 else "info",
        "Inference ran in fp32",
        "16 bits use the tensor cores and halve the activations. Check the results on a sample.",
        f'Call the model under torch.autocast("cuda", dtype={dtype}){at(training.set_up, "precision")}, '
        "or load its weights in that type.",
        {"place": training.set_up.places.get("precision")},
    )


def batch_of_one(recording: Recording) -> Iterator[Finding]:
    training = evidence.timed_inference(recording)
    if not training or not (seen := training.inference) or training.set_up.batch_size != 1:
        return
    used = fullest_share(recording, evidence.working_devices(recording) or task_devices(recording))
    if used is None or used >= _SPARE_MEMORY_SHARE or seen.items >= 2 * sum(rank.count for rank in training.ranks) > 0:
        return
    size = max(size for size in (2, 4, 8, 16, _MAX_SUGGESTED_BATCH) if size * used < 1)
    yield _finding(
        "batch-of-one",
        "warn",
        "The model was given one item at a time",
        f"That was {counted(training.count, 'call')} of {brief(training.p50_s or 0)}, "
        f"with {used:.0%} of the GPU's memory in use.",
        f"{batch_size_change(training.set_up, size, seen.place)}, and raise it while the items a second rise.",
        {"batch_size": 1, "suggested_batch_size": size, "peak_share": round(used, 3), "place": seen.place},
    )


def model_reloaded(recording: Recording) -> Iterator[Finding]:
    """It needs no number of batches: a few slow loads show it."""
    training = recording.training
    if not training or not training.inference or not (reloads := training.inference.reloads):
        return
    loop_s = max((training.last_s or 0) - (training.first_s or 0), reloads.lost_s)
    if not reloads.lost_s or reloads.lost_s < _RELOAD_SHARE * loop_s:
        return
    place = f" at {reloads.place}" if reloads.place else ""
    yield _finding(
        "model-reloaded",
        "warn",
        f"The same model was loaded {reloads.count + 1:,} times",
        f"Getting {reloads.model} ready again took {brief(reloads.lost_s)}, {reloads.lost_s / loop_s:.0%} of the loop.",
        f"Move the loading{place} out of the loop, and keep the model.",
        {"loads": reloads.count + 1, "seconds": reloads.lost_s, "place": reloads.place},
        reloads.lost_s * evidence.gpus_kept_waiting(recording),
    )


def _share(training: Training, phase: str) -> float:
    return training.phases_s.get(phase, 0) / (sum(training.phases_s.values()) or 1)


def _finding(
    name: str,
    status: Status,
    title: str,
    message: str,
    action: str,
    facts: Evidence,
    lost_gpu_s: float | None = None,
) -> Finding:
    lost_gpu_s = lost_gpu_s and round(lost_gpu_s, 3)
    return Finding(name, status, title, message, action, "code", evidence=facts, topic="usage", lost_gpu_s=lost_gpu_s)
