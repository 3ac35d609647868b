"""The shape of a transformer: what its size and its activations follow from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal


@dataclass(frozen=True)
class Linear:
    """A weight matrix. A fused one has several roles."""

    roles: tuple[str, ...]
    source: str
    """Names its input, which matrices with the same source share."""
    inputs: int
    outputs: int
    stored: int = 1
    """Copies in a layer: one for each expert."""
    used: int = 1
    """Copies that each token passes through."""

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs * self.stored


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    """Of the MLP that every token passes through. With experts it is the shared one, or 0."""
    vocabulary: int
    tied: bool = False
    has_head: bool = True
    """Whether it computes logits over the vocabulary."""
    is_encoder: bool = False
    positions: int = 0
    """Learned position embeddings; 0 with rotary ones."""

    gated: bool = True
    activation: str = ""
    """As the config names it. Without a name it is taken to be one fused kernel."""
    norm: Literal["rms", "rms-fp32", "layer"] = "rms"
    norms: int = 2
    """In each layer."""
    qk_norm: bool = False
    fused: tuple[str, ...] = ()
    """"qkv" and "gate-up", where one matrix does the work of several."""
    biases: tuple[str, ...] = ()
    """The roles that have one."""
    dropout: bool = False
    soft_capped: bool = False
    """A tanh bounds the logits and the attention scores. torch's fused attention cannot do that."""

    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0

    other_parameters: int = 0
    """Outside the layers, the embeddings and the head."""
    quantization: str | None = None
    """That of the checkpoint itself."""

    @property
    def query_width(self) -> int:
        return self.heads * self.head_width

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_width

    @property
    def active_mlp_width(self) -> int:
        return self.mlp_width + self.experts_per_token * self.expert_width

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        """Those of one layer."""
        widths = {"q": self.query_width, "k": self.kv_width, "v": self.kv_width}
        groups = [("q", "k", "v")] if "qkv" in self.fused else [("q",), ("k",), ("v",)]
        return (
            *(Linear(roles, "layer", self.width, sum(widths[role] for role in roles)) for roles in groups),
            Linear(("o",), "attention", self.query_width, self.width),
            *self._mlp("mlp", self.mlp_width, 1, 1),
            *self._mlp("expert", self.expert_width, self.experts, self.experts_per_token),
        )

    def _mlp(self, name: str, width: int, stored: int, used: int) -> list[Linear]:
        if not width:
            return []
        gated = [("gate", "up")] if "gate-up" in self.fused else [("gate",), ("up",)]
        groups = gated if self.gated else [("up",)]
        return [
            *(Linear(roles, name, self.width, width * len(roles), stored, used) for roles in groups),
            Linear(("down",), f"{name} hidden", width, self.width, stored, used),
        ]

    @property
    def head(self) -> Linear:
        return Linear(("head",), "final", self.width, self.vocabulary if self.has_head else 0)

    @cached_property
    def layer_matrix_parameters(self) -> int:
        """The part of a layer that can be quantised."""
        return sum(linear.parameters for linear in self.linears)

    @cached_property
    def layer_parameters(self) -> int:
        biases = sum(linear.outputs * linear.stored for linear in self.linears if linear.roles[0] in self.biases)
        norms = self.norms * self._norm_parameters + (2 * self.head_width if self.qk_norm else 0)
        routers = (self.experts + bool(self.mlp_width)) * self.width if self.experts else 0
        return self.layer_matrix_parameters + biases + norms + routers

    @cached_property
    def outer_parameters(self) -> int:
        """Embeddings, the last norm and the head."""
        head = (0 if self.tied else self.head.parameters) + (self.head.outputs if "head" in self.biases else 0)
        return (self.vocabulary + self.positions) * self.width + self._norm_parameters + head + self.other_parameters

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + self.outer_parameters

    @property
    def _norm_parameters(self) -> int:
        return self.width * (2 if self.norm == "layer" else 1)
