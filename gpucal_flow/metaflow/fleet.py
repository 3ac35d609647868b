"""@gpu_fleet: in a join, rolls the branches' checks up into a card and an artifact."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from metaflow import StepMutator, current
from metaflow.exception import MetaflowException

from gpucal_flow.fleet.model import encode_fleet
from gpucal_flow.fleet.results import NodeResult
from gpucal_flow.fleet.screening import absent, result_of, screen_tasks
from gpucal_flow.fleet.text import fleet_lines
from gpucal_flow.fleet.view import FleetReport, build_fleet_report, fleet_page
from gpucal_flow.metaflow import internals, shipping
from gpucal_flow.metaflow.wrappers import GpuJoinGuard
from gpucal_flow.model.codec import Document
from gpucal_flow.result import Profile
from gpucal_flow.storage import outerbounds
from gpucal_flow.storage.metaflow_tasks import DEFAULT_PREFIX
from gpucal_flow.util.arguments import require_known
from gpucal_flow.util.errors import GpucalError, describe, warn
from gpucal_flow.util.signatures import implemented_by

CARD_TYPE = "gpucal_fleet"
ARTIFACT = "gpu_fleet"  # and the card's id
# A branch's own check, or else what @gpu_profile(check=...) left.
_USUAL_SOURCES = ["gpu_check", f"{DEFAULT_PREFIX}data"]


class GpuFleetError(MetaflowException, GpucalError):
    headline = "Invalid @gpu_fleet"


class gpu_fleet(StepMutator):
    """On a join, roll up the checks that the branches made. The step finds the verdict in `self.gpu_fleet`.

    :param artifact: where each branch stored what `gpucal_flow.check()` returned
    """

    def _construct(self, *args: Any, **kwargs: Any) -> None:
        if args and callable(args[0]):
            _require_step(args[0])
        super().__init__(*args, **kwargs)

    @implemented_by(_construct)
    def __init__(self, decorated: Callable[..., Any] | None = None, /, *, artifact: str = "gpu_check") -> None: ...

    def __call__(self, step: Any = None, **kwargs: Any) -> Any:
        if step is not None:
            _require_step(step)
        return super().__call__(step, **kwargs)

    def init(self, *args: Any, **kwargs: Any) -> None:
        """Metaflow insists on this; `mutate` reads the arguments."""

    def mutate(self, mutable_step: Any) -> None:
        names = _sources(*self.get_args_kwargs())
        if not internals.may_be_a_join(mutable_step):
            raise GpuFleetError("@gpu_fleet goes on a join: a step that takes `inputs`")
        if not any(name == "card" and given["type"] == CARD_TYPE for name, _, _, given in mutable_step.decorator_specs):
            mutable_step.add_decorator("card", deco_kwargs={"type": CARD_TYPE, "id": ARTIFACT})
        mutable_step.add_decorator(GpuRollUp, deco_kwargs={"names": names}, duplicates=mutable_step.OVERRIDE)

    def add_to_package(self) -> Iterator[tuple[str, str]]:
        return shipping.files_not_included()


class GpuRollUp(GpuJoinGuard):
    """Added by @gpu_fleet. Being a guard too, it keeps the branches' checks from failing `merge_artifacts`."""

    def init(self, **kwargs: Any) -> None:
        """Metaflow insists on this, and does not take an inherited one."""

    def pre_step(self, step_name: str, flow: Any, inputs: Any = None) -> None:
        super().pre_step(step_name, flow, inputs)
        names, branches = self.get_args_kwargs()[1]["names"], list(inputs)
        results = [_result(branch, source, names) for branch, source in zip(branches, _labels(branches), strict=True)]
        fleet = screen_tasks(results, current.run_id)
        setattr(flow, ARTIFACT, encode_fleet(fleet))
        report = build_fleet_report(fleet)
        for _, line in fleet_lines(report):  # in ASCII, because a task's log may have any encoding
            print(f"gpucal: {line}".encode("ascii", "replace").decode(), flush=True)
        _write_card(flow, report)


def _write_card(flow: Any, report: FleetReport) -> None:
    """Now, because Metaflow draws no card for a step that fails, as this one may on seeing the verdict."""
    try:
        card = internals.DirectCard(flow, CARD_TYPE)
        card.register()
        card.write_page(fleet_page(report))
    except internals.MOVED:
        pass  # the card type draws it from the artifact when the step ends
    except Exception as error:  # noqa: BLE001
        warn(f"the fleet's card could not be written ({describe(error)})")


def _labels(branches: Sequence[Any]) -> list[str]:
    """A foreach over names, such as hosts', lends them to its tasks. Otherwise they are numbered."""
    values = [getattr(branch, "input", None) for branch in branches]
    if all(isinstance(value, str) and value for value in values) and len(set(values)) == len(values):
        return [str(value) for value in values]
    indices = [getattr(branch, "index", None) for branch in branches]
    return [
        f"task-{index}" for index in (indices if len(set(indices) - {None}) == len(indices) else range(len(values)))
    ]


def _result(branch: Any, source: str, names: Sequence[str]) -> NodeResult:
    for name in names:
        value = getattr(branch, name, None)
        if isinstance(value, Profile):
            value = value.to_dict()
        elif isinstance(value, Mapping) and outerbounds.OUR_KEY in value:
            value = _if_the_branchs_own(value[outerbounds.OUR_KEY])
        if value is not None:
            return result_of(value, source)
    if internals.ended_well(branch):
        reason = f"Its task ended well, but passed on no check of its own as {' or '.join(names)}."
        return NodeResult(host=source, source=source, unseen_reason=reason)
    return absent(source, f"Its task left no {names[0]} artifact.")


def _if_the_branchs_own(profile: Document) -> Document | None:
    """Artifacts are inherited, so a branch that died may still hold the profile of a step before the split."""
    _, run_id, step, _ = profile["context"]["task"].split("/")
    if current.step_name not in current.graph["steps"].get(step, {}).get("next", ()):
        return None
    return {**profile, "context": {**profile["context"], "screening_id": run_id}}


def _sources(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    try:
        if args:
            raise GpucalError(f"it takes keyword arguments only, such as artifact={args[0]!r}")
        require_known("argument", kwargs, ["artifact"])
        if not (isinstance(name := kwargs.get("artifact", "gpu_check"), str) and name.isidentifier()):
            raise GpucalError(f"artifact must be a Python name, not {name!r}")
    except GpucalError as error:
        raise GpuFleetError(f"@gpu_fleet: {error}") from None
    return [name] if "artifact" in kwargs else _USUAL_SOURCES


def _require_step(function: Any) -> None:
    if not hasattr(function, "is_step") and hasattr(function, "__name__"):
        raise GpuFleetError(f"@gpu_fleet must be above a join's @step, and on {function.__name__} it is not")
