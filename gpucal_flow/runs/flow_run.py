"""The profiles of a whole Metaflow run, or of one step's tasks, ranked by idle GPU time."""

import bisect
from collections.abc import Callable, Iterable
from typing import Any

from gpucal_flow.loading import is_pathspec, load
from gpucal_flow.model.plain import to_plain
from gpucal_flow.report.overlay import one_line, overlay_page
from gpucal_flow.report.view import Report
from gpucal_flow.result import Profile, recording_of, xcom_of
from gpucal_flow.runs.ranking import TaskSpent, most_idle_first, steps_spent, task_spent, total_spent
from gpucal_flow.runs.view import CHARTED_TASKS, run_report, run_status, task_pages
from gpucal_flow.util.errors import GpucalError, needs_extra

FORMAT, VERSION = "gpucal.run", 1


class FlowRun:
    """Keeps a few figures of each task, and the history only of those that are charted."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: list[TaskSpent] = []
        self._charted: list[Profile] = []
        self.unreadable: dict[str, str] = {}
        self.failed_tasks: list[str] = []
        """Those that Metaflow knows to have failed, where no profile shows it."""

    @property
    def task_count(self) -> int:
        return len({task.task for task in self._tasks} | self.unreadable.keys())

    def add(self, pathspec: str, foreach: str | None, profile: Profile) -> None:
        task = task_spent(pathspec, foreach, recording_of(profile), profile.findings, profile.totals)
        place = bisect.bisect(self._tasks, most_idle_first(task), key=most_idle_first)
        self._tasks.insert(place, task)
        self._charted.insert(place, profile)
        del self._charted[CHARTED_TASKS:]

    def add_failures(self, pathspecs: Iterable[str]) -> None:
        """Call it after the last `add`."""
        shown = {task.task for task in self._last_attempts() if task.has_failed}
        self.failed_tasks = [pathspec for pathspec in pathspecs if pathspec not in shown]

    def _last_attempts(self) -> Iterable[TaskSpent]:
        return {task.task: task for task in sorted(self._tasks, key=lambda task: task.attempt)}.values()

    def view(self) -> Report:
        return run_report(self._name, self._tasks, self.unreadable, self.failed_tasks)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "simulated": any(task.simulated for task in self._tasks),
            "status": run_status(self._tasks, self.unreadable, self.failed_tasks),
            "run": self._name,
            **to_plain(total_spent(self._tasks)),
            "steps": to_plain(steps_spent(self._tasks, self.failed_tasks)),
            "tasks": to_plain(self._tasks),
            "unreadable": self.unreadable,
            "failed_outside_profiles": self.failed_tasks,
        }

    def to_html(self) -> str:
        lines = [one_line(recording_of(one), ("utilization_pct", "memory_used_mib")) for one in self._charted]
        state = "running" if any(task.state == "running" for task in self._tasks) else "finished"
        if self.failed_tasks or any(task.has_failed for task in self._last_attempts()):
            state = "failed"
        view = self.view()
        pages = task_pages(view, self._tasks, [xcom_of(profile) for profile in self._charted])
        return overlay_page({**self.to_dict(), "state": state, "pages": pages}, view, lines)


def load_run(source: str, prepare: Callable[[Profile], Profile]) -> FlowRun | None:
    """None unless `source` names a run, or a step with several profiled tasks."""
    if not is_pathspec(source) or source.count("/") > 2:
        return None
    with needs_extra("metaflow", package="metaflow", purpose=f"{source} is no file, and a pathspec"):
        from gpucal_flow.storage.metaflow_history import every_profile
        from gpucal_flow.storage.metaflow_tasks import NOT_PROFILED, failed_tasks, resolved
    try:
        source = resolved(source)
        run = FlowRun(source)
        for pathspec, foreach, document in every_profile(source, run.unreadable):
            try:
                run.add(pathspec, foreach, prepare(load(document)))
            except GpucalError as error:
                run.unreadable[pathspec] = str(error)
        if run.task_count == len(run.unreadable):
            raise GpucalError(next(iter(run.unreadable.values()), NOT_PROFILED))
        run.add_failures(failed_tasks(source))
    except GpucalError as error:
        raise GpucalError(f"{source}: {error}") from None
    return run if source.count("/") == 1 or run.task_count > 1 else None
