"""The peak by formula. Not everything is alive at once, so it is the fullest of a few moments in a step."""

from dataclasses import dataclass

from gpucal_flow.sizing.memory import activations
from gpucal_flow.sizing.memory.architecture import Architecture
from gpucal_flow.sizing.memory.choices import SHARDINGS
from gpucal_flow.sizing.memory.job import Job
from gpucal_flow.sizing.memory.state import FP32, State

GIB = 2**30
PARTS = ("weights", "reference_model", "gradients", "optimizer", "activations", "logits", "kv_cache", "temporary")
# A chunked loss works on this share of the tokens at a time, as torchtune's does.
_CHUNK = 1 / 8


@dataclass(frozen=True)
class Moment:
    name: str
    parts: dict[str, float]
    """In bytes, by the names of PARTS."""

    @property
    def gib(self) -> float:
        return sum(self.parts.values()) / GIB


def peak(model: Architecture, job: Job) -> Moment:
    state = State(model, job)
    resident = {"weights": state.weights()}
    moments = []
    if job.method != "inference":
        resident |= {"reference_model": state.reference(), "optimizer": state.optimizer()}
        moments += _training(model, job, state)
    if job.method in ("inference", "grpo"):
        moments.append(_generation(model, job, state))
    fullest = max(moments, key=lambda moment: moment.gib)
    return Moment(fullest.name, resident | fullest.parts)


def _training(model: Architecture, job: Job, state: State) -> list[Moment]:
    tokens = job.sequences * job.length
    whole_layer = tokens * activations.whole_layer(model, job, state)
    one_layer = tokens * activations.kept_by_a_layer(model, job, state)
    kept = model.layers * one_layer
    head_input = model.width * state.compute_bytes if state.trains_all or state.is_adapted(model.head) else 0
    after_the_layers = tokens * (activations.norm(model, job, state) + head_input)
    working = tokens * activations.working_set(model, job, state) + state.dequantized()

    # Autocast's copies of the weights are kept as activations are; when they are trained, its cache holds them too.
    layer_cast = 0 if state.quantization else state.cast(model.layer_matrix_parameters)
    casts = layer_cast * (model.layers if job.checkpointing == "none" or state.trains_all else 1)

    carried = state.buckets() + (state.gradients() if job.accumulation > 1 else 0)
    finished = state.buckets() + state.gradients()
    head_gradient = state.matrix_gradient(model.head.parameters)
    layer_gradient = state.matrix_gradient(model.layer_parameters)
    logits, at_the_loss = _logits(model, job, state)
    # The embeddings' gradient is made whole. A tied head's waits for it, and their sum is a third tensor.
    embeddings = state.matrix_gradient(model.vocabulary * model.width) * (2 if model.tied and model.has_head else 1)
    if not model.tied and state.gradients() >= state.matrix_gradient(model.parameters):
        embeddings = 0

    def moment(name: str, gradients: float, kept: float, logits: float, temporary: float) -> Moment:
        return Moment(name, {"gradients": gradients, "activations": kept, "logits": logits, "temporary": temporary})

    # Each chunk adds its own gradient of the head to the sum of the earlier ones.
    chunk_gradients = 2 * head_gradient if job.loss == "chunked" else 0
    head_cast = state.cast(model.head.parameters)
    return [
        moment("the loss", carried + chunk_gradients, kept + after_the_layers, at_the_loss, casts + head_cast),
        moment(
            "the start of the backward pass",
            carried + head_gradient + layer_gradient,
            kept - one_layer + whole_layer,
            logits,
            casts + working,
        ),
        moment("the end of the backward pass", finished, whole_layer, logits, working),
        moment("the embeddings' gradient", finished, 0, logits, embeddings),
        moment("the optimizer's step", finished, 0, logits, state.optimizer_scratch()),
    ]


def _logits(model: Architecture, job: Job, state: State) -> tuple[float, float]:
    """(what the model's output holds for the whole step, what is alive while the loss is differentiated)"""
    scored = job.sequences * (job.completion_length if job.method == "grpo" else job.seq)
    count = scored * model.head.outputs
    logits = count * state.compute_bytes
    capped = logits if model.soft_capped else 0  # tanh keeps its result
    if job.loss == "plain":
        # The log-probabilities, their gradient and the logits' gradient. Encoders do not turn them into fp32.
        each = state.compute_bytes if model.is_encoder and not state.autocasts else FP32
        return logits, logits + capped + 3 * count * each
    if job.compile:  # the log-probabilities are worked out again, in the kernel that makes a chunk's gradient
        return 0, logits + _CHUNK * logits
    return logits, 2 * logits + capped + _CHUNK * 2 * logits


def _generation(model: Architecture, job: Job, state: State) -> Moment:
    """Reading the prompt, with room in the cache for all that follows."""
    cached = 0 if model.is_encoder else 2 * model.layers * model.kv_width * state.compute_bytes
    if "kv-cache" in SHARDINGS[job.sharding]:
        cached //= min(job.gpus, model.kv_heads)
    working = activations.working_set(model, job, state) + 2 * model.width * state.stream_bytes
    # A decoder scores only the last token, and samples from an fp32 copy.
    logits = job.seq * state.compute_bytes if model.is_encoder else state.compute_bytes + FP32
    parts = {
        "gradients": state.buckets(),
        "kv_cache": job.sequences * job.length * cached,
        "activations": job.sequences * job.seq * working,
        "logits": job.sequences * model.head.outputs * logits,
        "temporary": state.dequantized() + state.cast(model.head.parameters),
    }
    return Moment("the forward pass" if model.is_encoder else "generation", parts)
