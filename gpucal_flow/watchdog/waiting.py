"""What a process waits in, by its stacks and its flight recorder."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from gpucal_flow.model.hang import Collective, RankState
from gpucal_flow.util.bounded import parse_json
from gpucal_flow.watchdog.evidence import Place, frame_of
from gpucal_flow.watchdog.flight_recorder import FlightRecord, read_record
from gpucal_flow.watchdog.stack_requests import Answer
from gpucal_flow.workload.source_text import source_text

# Functions of any library, or of the user's, in which a rank waits for its peers. A rank that has left its peers
# behind may be in destroy_process_group, so that is not one.
_COLLECTIVES = frozenset(
    (
        *("barrier", "monitored_barrier", "all_reduce", "allreduce", "reduce", "broadcast", "broadcast_object_list"),
        *("all_gather", "allgather", "all_gather_into_tensor", "all_gather_object", "gather", "gather_object"),
        *("scatter", "scatter_object_list", "reduce_scatter", "reduce_scatter_tensor", "all_to_all"),
        *("all_to_all_single", "send", "recv", "send_object_list", "recv_object_list", "init_process_group"),
        *("new_group", "sync_global_devices", "process_allgather"),
    )
)
# These are everyday names too, so they count only in torch.distributed.
_AMBIGUOUS = frozenset(("reduce", "broadcast", "gather", "scatter", "send", "recv"))
# Where a thread waits for another thread or process, and so for no GPU: whole modules, and the idle threads of pools.
_WAITS = (
    *("/threading.py", "/queue.py", "/subprocess.py"),
    *(f"/multiprocessing/{name}.py" for name in ("connection", "queues", "synchronize", "popen_fork")),
)
_IDLE_IN_A_POOL = (("/concurrent/futures/thread.py", "_worker"), ("/multiprocessing/pool.py", "_handle_tasks"))
# A plain lock and a pipe have no frame of their own, so only the line shows them.
_WAITING_LINE = re.compile(
    r"(?i)with [\w.]*(?<![bc])(lock|mutex)(_\w+)?:"
    r"|([\w.]+ = )?(\w[\w.]*\.(acquire|std(in|out)\.read\w*)|os\.read)\([^()]*\)"
)
# Where a thread wakes because data has come. httpx, for one, calls `recv` itself, which has no frame.
_NETWORK = ("/socket.py", "/ssl.py", "/asyncio/base_events.py")
_RECEIVING_LINE = re.compile(r"\.recv(_into|from)?\(")
_THREAD_POOLS = ("/concurrent/futures/thread.py", "/multiprocessing/pool.py")


def is_on_a_socket(stack: Sequence[Place]) -> bool:
    if any(place.path.endswith(_NETWORK) for place in stack[:2]):
        return True
    return any(_RECEIVING_LINE.search(source_text(place.path, place.line) or "") for place in stack[:1])


def is_a_worker(stack: Sequence[Place]) -> bool:
    """Whether the thread is a pool's or runs the user's code. A library's own may only send heartbeats."""
    return any(place.path.endswith(_THREAD_POOLS) or frame_of(place).is_users for place in stack)


def is_parked(stack: Sequence[Place]) -> bool:
    """Whether the thread waits on a lock, a queue, a pipe or a child."""
    place = next((place for place in stack if not place.path.endswith("/selectors.py")), None)
    if place is None:
        return False
    if place.path.endswith(_WAITS):
        return place.function != "run"  # there, a thread is in its target, which is compiled
    if any(place.path.endswith(path) and place.function == function for path, function in _IDLE_IN_A_POOL):
        return True
    return bool(_WAITING_LINE.fullmatch(source_text(place.path, place.line) or ""))


def collective_in(places: Sequence[Place]) -> str | None:
    """The outermost, from the innermost frame of the user's own inwards."""
    depth = next((depth for depth, place in enumerate(places) if frame_of(place).is_users), len(places))
    for path, _, function in reversed(places[: depth + 1]):
        if function in _COLLECTIVES and (function not in _AMBIGUOUS or "/torch/distributed/" in path):
            return function
    return None


def records_of(rank: int, answer: Answer | None) -> Iterator[FlightRecord]:
    for text in answer.flight_records if answer else ():
        with contextlib.suppress(ValueError):  # a format that we do not know costs only this detail
            yield read_record(rank, parse_json(text.decode(errors="replace")))


def state_of(rank: int, answer: Answer | None, records: Sequence[FlightRecord]) -> RankState:
    """Under NCCL a rank waits wherever it next needs a result, so the flight recorder knows better than its stack."""
    waits = [wait for record in records for wait in record.state.waits_in]
    if not waits and answer and (name := collective_in(answer.main)):
        waits = [Collective(name)]
    completed = {group: seq for record in records for group, seq in record.state.completed.items()}
    return RankState(rank, waits, completed, bool(answer and answer.holds_gil))
