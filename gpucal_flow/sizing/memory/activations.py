"""What a layer keeps for the backward pass, in bytes for each token. It follows transformers and PEFT."""

from gpucal_flow.sizing.memory.architecture import Architecture
from gpucal_flow.sizing.memory.job import Job
from gpucal_flow.sizing.memory.state import FP32, State

# Tensors that an activation keeps. Those written out in Python keep their intermediate values too.
_ACTIVATION_TENSORS = {"gelu_new": 4, "gelu_fast": 7, "quick_gelu": 2}
_MASK = 1


def whole_layer(model: Architecture, job: Job, state: State) -> float:
    """Without checkpointing."""
    norms = model.norms * norm(model, job, state)
    if model.qk_norm:
        norms += _norm_bytes(model, job, state, state.compute_bytes) * (model.query_width + model.kv_width)
    masks = 2 * model.width * _MASK if model.dropout else 0
    return norms + masks + _attention(model, job, state) + _mlp(model, job, state) + _matrix_inputs(model, job, state)


def kept_by_a_layer(model: Architecture, job: Job, state: State) -> float:
    if "activations" in job.offload:
        return 0
    if job.checkpointing == "none":
        return whole_layer(model, job, state)
    layer_input = model.width * state.stream_bytes
    if job.checkpointing == "full":
        return layer_input
    # Selective: attention's result, and that of every other matrix product.
    products = sum(linear.outputs * linear.used for linear in model.linears)
    return layer_input + (model.query_width + products / 2) * state.compute_bytes


def working_set(model: Architecture, job: Job, state: State) -> float:
    """What is alive for a moment at a layer's widest point, in either direction."""
    tensors = max(3 if model.gated else 2, _ACTIVATION_TENSORS.get(model.activation, 1))
    mlp = tensors * model.active_mlp_width * state.compute_bytes
    scores = 2 * model.heads * job.length * FP32 if job.attention == "eager" else 0
    return 2 * model.width * state.stream_bytes + max(mlp, scores)


def norm(model: Architecture, job: Job, state: State) -> float:
    return model.width * _norm_bytes(model, job, state, state.stream_bytes)


def _norm_bytes(model: Architecture, job: Job, state: State, input_bytes: int) -> float:
    """A fused norm keeps its input. RMSNorm keeps that in fp32, and its result too if its weight is trained."""
    if model.norm == "layer" or job.compile:
        return input_bytes
    result = FP32 if model.norm == "rms-fp32" else input_bytes
    return FP32 + (result if state.trains_all else 0)


def _attention(model: Architecture, job: Job, state: State) -> float:
    """Queries, keys, values and the result. Only flash attention takes grouped keys without repeating them."""
    keys = model.kv_width if job.attention == "flash" else model.query_width
    widths = 2 * model.query_width + 2 * keys
    if "qkv" in model.fused and keys == model.kv_width and not model.positions and not job.compile:
        widths += model.query_width + keys  # the values are a view, which holds the keys from before their rotation
    if job.attention != "eager":
        return widths * state.compute_bytes
    # The softmax in fp32, its 16-bit copy, and the tanh's result.
    score = FP32 + ((state.compute_bytes < FP32) + model.soft_capped) * state.compute_bytes
    return widths * state.compute_bytes + model.heads * job.length * score


def _mlp(model: Architecture, job: Job, state: State) -> float:
    """The activation's input; with a gate, the two factors too. A compiler works the activation out again."""
    tensors = 1 if job.compile else _ACTIVATION_TENSORS.get(model.activation, 1)
    if model.gated:
        tensors += 1 if job.compile else 2
    expert_results = model.experts_per_token * model.width  # kept for the router's gradient
    return (tensors * model.active_mlp_width + expert_results) * state.compute_bytes


def _matrix_inputs(model: Architecture, job: Job, state: State) -> float:
    """A frozen matrix needs no input for the backward pass. A trained one does, and so does an adapter."""
    keeps_all = state.trains_all or bool(state.quantization and state.quantization.keeps_inputs)
    shared: dict[str, float] = {}
    own = 0.0
    for linear in model.linears:
        width = linear.inputs * linear.used
        adapted = state.is_adapted(linear)
        if adapted:
            own += job.lora_rank * linear.used * (state.compute_bytes if state.autocasts else FP32)
        if adapted and state.compute_bytes < FP32 and not job.compile:  # each casts its own copy
            own += width * (state.compute_bytes if state.autocasts else FP32)
            adapted = False
        if state.trains_all and state.autocasts and linear.source in ("layer", "mlp") and not job.compile:
            own += width * state.compute_bytes  # and so does each matrix that follows an fp32 norm
        elif keeps_all or adapted:
            shared[linear.source] = width * state.compute_bytes
    shared.pop("attention", None)  # attention keeps its own result
    return own + sum(shared.values())
