"""autosize=True: `flow.py run` decides a step's request once, and launches each of its tasks with it.

The earlier runs are read by a process of its own, beside the steps that come first, so that it can be given up on.
"""

import json
import sys
import time
from typing import Any

import metaflow
from metaflow import StepMutator

from gpucal_flow.metaflow import resources
from gpucal_flow.metaflow.launch_hooks import LaunchHook, metadata_of
from gpucal_flow.model.plain import to_plain
from gpucal_flow.model.recording import Context, Request
from gpucal_flow.processes.descriptors import Descriptor
from gpucal_flow.processes.launcher import Launcher
from gpucal_flow.sizing.advice.resize import Resize, history_timeout_s
from gpucal_flow.util.errors import describe, warn

_MAX_ANSWER_BYTES = 2**20
_SCHEDULERS = {"argo-workflows", "step-functions", "airflow"}


class GpuResize(StepMutator):
    """Carries a Resize to a task, on whatever machine, as the arguments of a `--with`."""

    def init(self, **kwargs: Any) -> None:
        """Metaflow insists on this; @gpu_profile reads the arguments."""


class Autosizer(LaunchHook):
    name = "gpu_autosize"
    look_up: "_LookUp | None" = None

    def step_init(
        self, flow: Any, graph: Any, step_name: str, decorators: Any, environment: Any, datastore: Any, logger: Any
    ) -> None:
        self._step, self._datastore = step_name, datastore
        if "create" in sys.argv and _SCHEDULERS & set(sys.argv):
            warn(f"autosize has no effect on {step_name} here: a scheduler fixes a step's resources at deployment")

    def runtime_init(self, flow: Any, graph: Any, package: Any, run_id: str) -> None:
        self.go_last(flow, self._step)  # to have the last word after @kubernetes and @batch
        if self.look_up is None:
            hooks = {step.name: one for step in flow for one in step.decorators if isinstance(one, Autosizer)}
            written = {name: _written(getattr(flow, name).decorators) for name in hooks}
            look_up = _LookUp(f"{flow.name}/{run_id}", self._datastore, written)
            for hook in hooks.values():
                hook.look_up = look_up

    def runtime_step_cli(self, cli_args: Any, retry_count: int, max_user_code_retries: int, ubf_context: Any) -> None:
        if self.look_up is None:
            return
        resize = self.look_up.resize(self._step).for_attempt(is_retry=retry_count > 0)
        if cli_args.commands[0] in resources.DECORATORS:
            amounts = {"cpu": resize.cpus, "memory": resize.memory_mib}
            cli_args.command_options.update({name: f"{amount:.0f}" for name, amount in amounts.items() if amount})
        cli_args.top_level_options["with"].append(GpuResize(**resize._asdict()).make_decorator_spec())

    def runtime_finished(self, exception: BaseException | None) -> None:
        if self.look_up:
            self.look_up.end()


def _written(decorators: Any) -> Context:
    given = [one for one in decorators if one.name in resources.DECORATORS]
    amounts = resources.requested(one.attributes for one in given)
    return Context(requests=[Request(one.name) for one in given], **amounts)


class _LookUp:
    """The decisions for all of a run's steps. Nothing here raises: without an answer, the written requests stand."""

    def __init__(self, run: str, datastore: Any, written: dict[str, Context]) -> None:
        self._resizes: dict[str, Resize] = {}
        self._process = None
        try:
            timeout_s = history_timeout_s()
            self._deadline_s, self._answer = time.monotonic() + timeout_s, Descriptor.temporary()
            where = {"run": run, "metadata": metadata_of(datastore), "namespace": metaflow.get_namespace()}
            request = json.dumps({**where, "written": to_plain(written)})
            launcher = Launcher("metaflow.earlier_runs", request, imports="caller", lifetime_s=timeout_s)
            self._process = launcher.detach(stdout=self._answer)
        except Exception as error:  # noqa: BLE001
            warn(f"autosize could not look for earlier runs ({describe(error)})")

    def resize(self, step: str) -> Resize:
        try:
            if self._process and self._process.wait(self._deadline_s - time.monotonic()) == 0:
                answer = json.loads(self._answer.read_from_start(_MAX_ANSWER_BYTES))
                if problem := answer.get("problem"):
                    warn(f"autosize could not read the earlier runs ({problem})")
                self._resizes = {name: Resize(**resize) for name, resize in answer.get("steps", {}).items()}
        except Exception as error:  # noqa: BLE001
            warn(f"autosize could not read the earlier runs ({describe(error)})")
        self.end()
        return self._resizes.get(step, Resize("no-history"))

    def end(self) -> None:
        if process := self._process:
            self._process = None
            process.end()
            self._answer.close()
