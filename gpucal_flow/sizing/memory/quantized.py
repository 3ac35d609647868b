"""How a checkpoint is quantised: the format of each matrix, from quantization_config or hf_quant_config.json."""

import fnmatch
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gpucal_flow.sizing.memory.architecture import Architecture, Linear
from gpucal_flow.sizing.memory.choices import QUANTIZATIONS
from gpucal_flow.sizing.memory.config_keys import Keys
from gpucal_flow.sizing.memory.configs import text_keys
from gpucal_flow.util.errors import GpucalError

# Real checkpoints list up to three patterns for each layer.
MAX_PATTERNS = 2_000
# A regular expression with more repeats than this, or with a repeated group, could take hours to fail.
MAX_REPEATS = 4
_EXCLUSION_KEYS = ("modules_to_not_convert", "exclude_modules", "ignore", "ignored_layers", "llm_int8_skip_modules")
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_PREFIX = re.compile(r"^((model|language_model|backbone|transformer)\.)+")
_ONE_EXPERT = re.compile(r"(?<=\.experts)\..*")
# ModelOpt's quant_algo, and other libraries' quant_method, where it is not our name.
_NAMES = (
    dict.fromkeys(("fp8_per_channel_per_token", "fp8_pb_wo", "fbgemm_fp8"), "fp8")
    | dict.fromkeys(("w4a16_nvfp4", "nvfp4_awq", "w4a8_nvfp4_fp8"), "nvfp4")
    | dict.fromkeys(("w4a16_mxfp4", "w4a8_mxfp4_fp8"), "mxfp4")
    | dict.fromkeys(("w4a16_awq", "w4a8_awq", "int4_awq"), "awq-int4")
    | {"w8a8_sq_per_channel": "int8"}
)
# By the type and the bits of compressed-tensors' weights. Groups of 32 make NVFP4 and FP8 the MX formats.
_SCHEMES = {("float", 8): "fp8", ("float", 4): "nvfp4", ("int", 8): "int8", ("int", 4): "w4a16"}
_MICROSCALED = {"fp8": "mxfp8", "nvfp4": "mxfp4"}
# Formats whose groups may be of any size: the bits of a weight, and of each group's scale and zero point.
_GROUPED = {"gptq-int4": (4, 20), "awq-int4": (4, 20), "gptq-int8": (8, 24), "w4a16": (4, 16)}


class Format(NamedTuple):
    name: str
    """In the words of the `quantization` option, which validates it."""
    group_size: object = None

    @property
    def bits(self) -> float:
        if self.name in _GROUPED and isinstance(self.group_size, int):
            weight, scale = _GROUPED[self.name]
            return weight + (scale / self.group_size if self.group_size > 0 else 0)
        return QUANTIZATIONS[self.name].bits


class _QuantizedModules:
    """A list of modules, each a name, a glob, or a regular expression after "re:". A module includes its children."""

    def __init__(self, entries: Iterable[object]) -> None:
        self._names: set[str] = set()
        self._globs: list[re.Pattern[str]] = []
        self._expressions: list[re.Pattern[str]] = []
        for entry in map(str, entries):
            short = _PREFIX.sub("", entry)
            if entry.startswith("re:"):
                self._expressions.append(_expression(entry[3:]))
            elif "*" in entry:
                self._globs.append(re.compile(f"{fnmatch.translate(short)}|{fnmatch.translate(short + '.*')}"))
            else:
                self._names.add(_ONE_EXPERT.sub("", short))
            if len(self._globs) + len(self._expressions) > MAX_PATTERNS:
                raise GpucalError(f"it has over {MAX_PATTERNS:,} patterns of modules")

    def __contains__(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return (
            not self._names.isdisjoint(runs)
            or any(glob.match(name) for glob in self._globs)
            or any(pattern.match(prefix + name) for pattern in self._expressions for prefix in _PREFIXES)
        )


Rule = tuple[_QuantizedModules | None, Format]
"""Without modules, it is for every matrix in the layers."""


def as_stored(model: Architecture, config: Mapping[str, Any], modelopt: Mapping[str, Any] | None) -> Architecture:
    """The architecture with its stored quantisation. `modelopt` is the content of hf_quant_config.json."""
    text = text_keys(config)
    settings = config.get("quantization_config") or text.get("quantization_config") or text.get("compression_config")
    settings = {"expert_dtype": text.get("expert_dtype"), **settings} if isinstance(settings, dict) else None
    if modelopt is not None:
        settings = {"quant_method": "modelopt", **modelopt}
    if settings is None:
        return model
    keys = Keys(settings["quantization"] if isinstance(settings.get("quantization"), dict) else settings)
    scheme = keys.get("kv_cache_quant_algo") or keys.get("kv_cache_scheme")
    if scheme == "FP8" or (isinstance(scheme, dict) and scheme.get("num_bits") == 8):
        model = replace(model, kv_cache_dtype="fp8")
    rules = list(_rules(keys))
    if unknown := [form.name for _, form in rules if form.name not in QUANTIZATIONS]:
        return replace(model, quantization=unknown[0])  # which is refused, unless the caller names another
    return _with_formats(model, rules, _QuantizedModules(entry for key in _EXCLUSION_KEYS for entry in keys.items(key)))


def _with_formats(model: Architecture, rules: list[Rule], excluded: _QuantizedModules) -> Architecture:
    shares: Counter[str] = Counter()

    def stored(name: str, linear: Linear, rules: list[Rule]) -> Linear:
        form = next((form for modules, form in rules if modules is None or name in modules), None)
        if form is None or name in excluded:
            return linear
        shares[form.name] += linear.parameters
        return replace(linear, bits=form.bits)

    stack = tuple(
        replace(layer, linears=tuple(stored(f"layers.{index}.{one.name}", one, rules) for one in layer.linears))
        for index, layer in enumerate(model.stack)
    )
    head = stored("lm_head", model.head, [rule for rule in rules if rule[0] is not None and not model.tied])
    return replace(
        model, stack=stack, head_bits=head.bits, quantization=max(shares, key=shares.__getitem__, default=None)
    )


def _rules(keys: Keys) -> Iterator[Rule]:
    method = str(keys.get("quant_algo") or keys.get("quant_method", "")).lower()
    if isinstance(layers := keys.get("quantized_layers"), dict) and layers:
        by_algorithm: dict[str, list[str]] = {}
        for name, own in layers.items():
            by_algorithm.setdefault(str(own.get("quant_algo") if isinstance(own, dict) else own), []).append(name)
        yield from ((_QuantizedModules(names), _format(algorithm)) for algorithm, names in by_algorithm.items())
    elif isinstance(groups := keys.get("config_groups"), dict):
        rules = [_group(Keys(group)) for group in groups.values() if isinstance(group, dict) and group.get("weights")]
        yield from sorted(rules, key=lambda rule: rule[0] is None)
    elif keys.get("load_in_4bit"):
        yield None, Format("nf4-dq" if keys.get("bnb_4bit_use_double_quant") else "nf4")
    elif keys.get("load_in_8bit"):
        yield None, Format("int8")
    elif method in ("gptq", "awq", "auto-round"):
        yield None, Format(f"{'awq' if method == 'awq' else 'gptq'}-int{keys.get('bits', 4)}", keys.get("group_size"))
    elif method or not keys.get("kv_cache_quant_algo"):
        if keys.get("expert_dtype") == "fp4":
            yield _QuantizedModules(["experts"]), Format("mxfp4")
        # transformers' mxfp4 is of the experts alone
        yield (
            _QuantizedModules(["experts"]) if keys.get("quant_method") == "mxfp4" else None,
            _format(method or "unnamed"),
        )


def _format(algorithm: str) -> Format:
    return Format(_NAMES.get(algorithm.lower(), algorithm.lower()))


def _group(keys: Keys) -> Rule:
    if not isinstance(keys.get("weights"), dict):
        raise GpucalError(f"a group's weights must be an object, not {reprlib.repr(keys.get('weights'))}")
    weights, targets = Keys(keys.get("weights")), keys.items("targets")
    kind, bits, group_size = str(weights.get("type", "int")), weights.size("num_bits"), weights.get("group_size")
    name = _SCHEMES.get((kind, bits), f"{kind}{bits}")
    form = Format(_MICROSCALED.get(name, name) if group_size == 32 else name, group_size)
    return None if "Linear" in targets or not targets else _QuantizedModules(targets), form


def _expression(text: str) -> re.Pattern[str]:
    if len(re.findall(r"[*+{]", text)) > MAX_REPEATS or re.search(r"\)[*+{]", text):
        raise GpucalError(f"the pattern {reprlib.repr(text)} has over {MAX_REPEATS} repeats, or repeats a group")
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise GpucalError(f"the pattern {reprlib.repr(text)} is not a regular expression: {error}") from None
