"""Our card types, and the short name for `--with`. The build copies this file to where Metaflow looks for extensions.

Every flow on the machine imports that copy, and ships it to tasks that may not have gpucal, so it
imports gpucal only when asked. It draws only when the decorator could not write the card itself.
"""

from typing import Any

from metaflow.plugins.cards.card_modules.card import MetaflowCard
from metaflow.user_decorators.user_step_decorator import StepMutator


class GpuProfileByName(StepMutator):
    """Makes `--with gpu_profile` work in a flow that does not import gpucal. Defining a mutator registers its name."""

    _decorator_name = "gpu_profile"

    @classmethod
    def parse_decorator_spec(cls, spec: str) -> Any:
        from gpucal_flow.metaflow.decorators import gpu_profile

        return gpu_profile.parse_decorator_spec(spec)


class GpucalCard(MetaflowCard):
    type = "gpucal"
    ALLOW_USER_COMPONENTS = False  # so that `current.card.append` still means the user's own card
    RUNTIME_UPDATABLE = True

    def render(self, task: Any) -> str:
        return self.render_runtime(task, self.runtime_data or {})

    def render_runtime(self, task: Any, data: dict[str, Any]) -> str:
        from gpucal_flow.report.page import render_page

        return render_page(data.get("user"), reload_token=self.RELOAD_POLICY_TOKEN)

    def refresh(self, task: Any, data: dict[str, Any]) -> Any:
        return data.get("user")


class GpucalFleetCard(MetaflowCard):
    type = "gpucal_fleet"
    ALLOW_USER_COMPONENTS = False

    def render(self, task: Any) -> str:
        from gpucal_flow.fleet.model import decode_fleet
        from gpucal_flow.fleet.view import build_fleet_report, fleet_page

        return fleet_page(build_fleet_report(decode_fleet(task["gpu_fleet"].data)))


CARDS = [GpucalCard, GpucalFleetCard]
