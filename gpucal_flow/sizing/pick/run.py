"""gc.pick: from what is known of a job to the machines that it fits on."""

import difflib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import NamedTuple

from gpucal_flow.loading import load
from gpucal_flow.model.gpu_specs import gpus_named
from gpucal_flow.model.plain import from_plain
from gpucal_flow.result import Profile
from gpucal_flow.runs.history.model import FORMAT as HISTORY_FORMAT
from gpucal_flow.runs.history.result import RunHistory
from gpucal_flow.sizing.advice import needs
from gpucal_flow.sizing.advice.needs import Need
from gpucal_flow.sizing.advice.ranking import RANKS, Constraints, choose, is_meant, names_of
from gpucal_flow.sizing.memory import estimate
from gpucal_flow.sizing.pick import steps
from gpucal_flow.sizing.pick.live_prices import live_offers
from gpucal_flow.sizing.pick.result import Pick
from gpucal_flow.sizing.pick.view import price_notes
from gpucal_flow.sizing.prices.offers import PROVIDERS, Offer, shipped_offers, unknown_gpu
from gpucal_flow.sizing.prices.price_file import read_prices
from gpucal_flow.storage import files
from gpucal_flow.util.arguments import as_count, as_flag, as_number, as_path, require_known
from gpucal_flow.util.errors import GpucalError

# Over a figure that the caller gives. The driver keeps up to 5% of the reported memory for itself.
_HEADROOM_PCT = 5
_TIMEOUT_S = 30
_PROVIDER_ALIASES = {"lambdalabs": "lambda", "vastai": "vast", "vast.ai": "vast"}

Number = float | str | None
Names = str | Iterable[str] | None


class _Estimated(NamedTuple):
    need: Need
    splits: list[estimate.Split]


# A mapping is a history.
_Evidence = _Estimated | Profile | steps.ManyTasks | Mapping[str, object]


def pick(
    *evidence: object,
    step: str | None = None,
    vram_gib: Number = None,
    headroom_pct: Number = None,
    gpus: Number = None,
    gpu: Names = None,
    provider: Names = None,
    exclude: Names = None,
    bf16: bool | None = None,
    min_compute_capability: Number = None,
    min_cpus: Number = None,
    min_ram_gib: Number = None,
    spot: bool | None = None,
    max_usd_per_hour: Number = None,
    budget_usd: Number = None,
    deadline_hours: Number = None,
    total_steps: Number = None,
    rank: str | None = None,
    prices: str | os.PathLike[str] | None = None,
    live: bool = False,
    timeout_s: Number = None,
) -> Pick:
    """Rank the machines that a job fits on. When nothing fits, the result has no candidates and says what to relax.

    :param evidence: an estimate, measurements, or both. Those are profiles (or anything that `load` opens), a history,
        or what `history` reads, such as `"TrainFlow/train"`, `"TrainFlow/latest"` or a folder
    :param step: the step to size, where the measurements are of several
    :param vram_gib: the memory that each GPU must have; it overrides the evidence
    :param headroom_pct: added to that memory; 5 by default with `vram_gib`
    :param gpus: the fewest GPUs in an instance; by default, as many as were estimated or did work
    :param gpu: only these models, such as `"A100"` or `"H100 PCIe"`
    :param provider: only these providers, such as `"aws"`
    :param exclude: providers, GPUs, instances or regions to leave out
    :param bf16: only cards with bf16; on if the job used it, or may have
    :param min_compute_capability: only NVIDIA cards from this one up
    :param min_cpus: the fewest CPUs of the host
    :param min_ram_gib: the least RAM of the host
    :param spot: list spot prices too
    :param max_usd_per_hour: the highest price of an instance
    :param budget_usd: the most that the run may cost; it needs a profile with a step time
    :param deadline_hours: the longest that the run may take; it needs a profile with a step time
    :param total_steps: the steps of the whole run; by default, the profile's
    :param rank: order by `"hour"` (the default), `"cost"` or `"speed"`
    :param prices: a CSV file of your own machines, in place of the shipped table
    :param live: fetch today's prices; it needs the `prices` extra
    :param timeout_s: how long to wait for live prices; 30 by default
    """
    defaults: dict[str, object] = {}

    def or_default(name: str, value: object, default: object) -> object:
        return defaults.setdefault(name, default) if value is None else value

    constraints = Constraints(
        providers=tuple(_PROVIDER_ALIASES.get(name.lower(), name.lower()) for name in _names("--provider", provider)),
        gpu_names=_names("--gpu", gpu),
        exclusions=_names("--exclude", exclude),
        min_compute_capability=_optional("--min-compute-capability", min_compute_capability, 0, 20),
        min_cpus=_optional("--min-cpus", min_cpus, 0, 100_000),
        min_ram_gib=_optional("--min-ram-gib", min_ram_gib, 0, needs.MAX_GIB),
        spot=as_flag("--spot", or_default("spot", spot, False)),
        max_usd_per_hour=_optional("--max-usd-per-hour", max_usd_per_hour, 0, 1e6),
        budget_usd=_optional("--budget-usd", budget_usd, 0, 1e9),
        deadline_hours=_optional("--deadline-hours", deadline_hours, 0, 1e6),
    )
    rank = str(or_default("rank", rank, "hour")).lower()
    require_known("--rank", [rank], RANKS)

    given_gib = _optional("--vram-gib", vram_gib, 0.001, needs.MAX_GIB)
    opened = [_open(source) for source in evidence]
    need = _need(opened, step, given_gib)
    # A measurement or a given size is of the job as it ran, and says nothing of its splitting.
    splits = opened[0].splits if len(opened) == 1 and isinstance(opened[0], _Estimated) and not given_gib else []
    # Estimates and measurements bring their own headroom.
    if given_gib or headroom_pct is not None:
        pct = as_number("--headroom-pct", or_default("headroom_pct", headroom_pct, _HEADROOM_PCT), 0, 1000)
        need = replace(need, required_gib=need.required_gib * (1 + pct / 100))
        splits = [replace(split, required_gib=split.required_gib * (1 + pct / 100)) for split in splits]
    need = needs.on_gpus(need, as_count("--gpus", or_default("gpus", gpus, need.gpus), lowest=1))
    need = replace(
        need,
        bf16=as_flag("--bf16", or_default("bf16", bf16, need.bf16)),
        cpus=need.cpus if min_cpus is None else constraints.min_cpus,
        ram_gib=need.ram_gib if min_ram_gib is None else constraints.min_ram_gib,
    )
    if need.timing:
        count = as_count("--total-steps", or_default("total_steps", total_steps, need.timing.steps), 10**12, lowest=1)
        is_whole_run = need.timing.is_whole_run or total_steps is not None
        if not is_whole_run and (budget_usd is not None or deadline_hours is not None):
            raise GpucalError("a budget or a deadline needs --total-steps: this profile is of only a part of the run")
        need = replace(need, timing=replace(need.timing, steps=count, is_whole_run=is_whole_run))
    else:
        timed = {"--total-steps": total_steps, "--budget-usd": budget_usd, "--deadline-hours": deadline_hours}
        _refuse_untimed({**timed, f"--rank {rank}": None if rank == "hour" else rank})

    live = as_flag("--live", live)
    offers, notes = ([], []) if prices is None else read_prices(as_path(prices))
    providers = [*(PROVIDERS if live or not offers else ()), *(offer.provider.lower() for offer in offers)]
    require_known("provider", constraints.providers, list(dict.fromkeys(providers)))
    _require_known_gpus(constraints.gpu_names, offers)
    wait_s = as_number("--timeout-s", _TIMEOUT_S if timeout_s is None else timeout_s, 1, 3600)
    if live:
        or_default("timeout_s", timeout_s, _TIMEOUT_S)
        least_gib = min([need.required_gib, *(split.required_gib for split in splits)])
        found, fallbacks = live_offers(replace(need, required_gib=least_gib), constraints, wait_s)
        offers, notes = offers + found, notes + fallbacks
    offers = offers or list(shipped_offers())
    _require_known_exclusions(constraints.exclusions, [*offers, *shipped_offers()])

    choice = choose(need, offers, constraints, rank, splits)
    listed = [candidate.offer for candidate in choice.candidates] or offers
    return Pick(choice, [*notes, *price_notes(listed, date.today())], defaults)


def _need(opened: Sequence[_Evidence], step: str | None, given_gib: float | None) -> Need:
    estimates = [item.need for item in opened if isinstance(item, _Estimated)]
    tasks = [item for item in opened if isinstance(item, (Profile, steps.ManyTasks))]
    histories = [item for item in opened if isinstance(item, Mapping)]
    if len(estimates) > 1 or len(histories) + bool(tasks) > 1:
        raise GpucalError("give at most one estimate, and either one history or the profiles of one step")
    need = estimates[0] if estimates else Need(given_gib, "given") if given_gib else None
    if histories:
        need = steps.need_of_history(histories[0], step, need)
    elif len(tasks) == 1 and isinstance(tasks[0], Profile) and step is None:
        need = steps.need_of_profile(tasks[0], need)
    elif tasks:
        need = steps.need_of_tasks(tasks, step, need)
    elif step is not None:
        raise GpucalError("--step chooses among the steps of a flow, a folder or a history: give one")
    if need is None:
        raise GpucalError("give --vram-gib, an estimate or a profile")
    if given_gib and opened:
        lower = need.evidence != "given" and given_gib < need.required_gib
        note = f"--vram-gib is below the {need.required_gib:.1f} GiB that the evidence calls for."
        return replace(need, required_gib=given_gib, evidence="given", notes=(note,) * lower)
    return need


def _open(source: object) -> _Evidence:
    if isinstance(source, Profile):
        return source
    if steps.names_many(source):
        return steps.ManyTasks(source)
    if isinstance(source, (int, float)):
        raise GpucalError(f"a size is given by name: vram_gib={source}")
    if isinstance(source, (str, os.PathLike)) and os.path.exists(source):  # noqa: PTH110
        return _open_file(Path(source))
    document = source.to_dict() if isinstance(source, (estimate.Estimate, RunHistory)) else source
    if isinstance(document, Mapping) and document.get("format") == HISTORY_FORMAT:
        return document
    if isinstance(document, Mapping) and document.get("format") == estimate.FORMAT:
        return _Estimated(needs.from_estimate(document), _splits(document))
    if isinstance(document, Mapping) and "model_type" in document:
        raise GpucalError("it is a model's config: size the job with `gpucal estimate --json`, and give that")
    return load(document)


def _splits(document: Mapping[str, object]) -> list[estimate.Split]:
    splits = from_plain(list[estimate.Split], document.get("tensor_parallel") or [], "tensor_parallel")
    for split in splits:
        as_count("the estimate's tensor_parallel_size", split.tensor_parallel_size, lowest=2)
        as_number("a split's required_gib", split.required_gib, 0.001, math.inf)
    return splits


def _open_file(path: Path) -> _Evidence:
    try:
        document = files.read_document(path)
        if isinstance(document, Mapping):
            return _open(document)
    except GpucalError as error:
        if files.is_stream(path) or path.suffix.lower() == ".json":
            raise GpucalError(f"{path}: {error}") from None
    return load(path)  # as a log


def _names(option: str, value: Names) -> tuple[str, ...]:
    texts = [] if value is None else value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    names = tuple(name.strip() for text in texts for name in str(text).split(","))
    if not all(names):
        raise GpucalError(f"{option} has an empty name")
    return names


def _optional(option: str, value: object, lowest: float, highest: float) -> float | None:
    return None if value is None else as_number(option, value, lowest, highest)


def _refuse_untimed(options: Mapping[str, object]) -> None:
    for option, value in options.items():
        if value is not None:
            raise GpucalError(
                f"{option} needs a step time, measured on a known GPU and on as many as are asked for: "
                "give a profile from gpucal calibrate or gpucal run"
            )


def _require_known_gpus(names: Iterable[str], own: Sequence[Offer]) -> None:
    for name in names:
        if not gpus_named(name) and not any(is_meant(name, offer) for offer in own):
            raise unknown_gpu(name)


def _require_known_exclusions(names: Iterable[str], offers: Sequence[Offer]) -> None:
    known = sorted({name for offer in offers for name in (*names_of(offer), offer.gpu.name.lower())})
    for name in names:
        if not gpus_named(name) and name.lower() not in known:
            nearest = difflib.get_close_matches(name.lower()[:60], known, n=1, cutoff=0.3)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            raise GpucalError(f"--exclude {name!r} is no provider, GPU, instance or region{hint}")
