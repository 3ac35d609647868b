"""What a thread is doing, told from the names on its stack."""

from itertools import chain
from types import CodeType
from typing import NamedTuple

from gpucal_flow.workload import frames
from gpucal_flow.workload.frames import FrameCopy, Stack, UserLine

# The kinds that are never stored. In the first two the host waits for the GPU, or for another rank.
GPU_WAIT, COLLECTIVE, READ_BACK = "gpu-wait", "collective", "read-back"
GPU_WAITS = (GPU_WAIT, COLLECTIVE, READ_BACK)
DRIVES_A_GPU = (*GPU_WAITS, "launch")
WAITS_FOR_OTHERS = ("loader", "workers", "subprocess")
MAX_CACHED = 4096
# How deep into a library the position in the program is noted, to tell its own stages apart.
_LIBRARY_DEPTH = 3
# How deep to look for a public name, past decorators and the like.
_MAX_WRAPPERS = 5


class _Signs(NamedTuple):
    kind: str
    modules: str = ""
    """How the full name of a function begins, if it is of this kind."""
    functions: str = ""
    """The last part of such a name."""
    compiled: str = ""
    """The same, only for a function with no frame: in Python, that name could mean anything."""


# The first row that any frame beneath the user's matches: torch.save() opens a file and copies from the GPU.
_SIGNS = (
    _Signs(
        "compile",
        "torch._dynamo.convert_frame. torch._inductor.compile_fx. torch._inductor.async_compile. triton.compiler. "
        "torch.utils.cpp_extension. torch.jit._script.script torch.jit._trace.trace jax._src.compiler. "
        "tensorflow.python.framework.func_graph. numba.core.compiler.",
    ),
    _Signs(
        "save",
        "torch.serialization.save torch.distributed.checkpoint.state_dict_saver. pickle.dump _pickle.dump json.dump "
        "joblib.numpy_pickle.dump orbax.checkpoint.",
        "save save_pretrained save_file save_model save_checkpoint _save_checkpoint save_weights save_to_disk savez "
        "savez_compressed savetxt savefig write_table write_parquet to_parquet to_csv imwrite upload_file put_object",
        "write writelines writerows tofile fsync",
    ),
    _Signs(
        "download",
        "socket. _socket. ssl. http.client. urllib.request. urllib3. requests. httpx. botocore. boto3. s3transfer. "
        "s3fs. gcsfs. google.cloud. azure. huggingface_hub.file_download. metaflow.plugins.datatools.s3. grpc. "
        "sqlalchemy. psycopg pymysql. snowflake. asyncio.base_events. asyncio.streams. aiohttp. aiobotocore.",
        compiled="recv recv_into recvfrom sendall",
    ),
    _Signs(
        "load-model",
        "torch.serialization.load timm.models._factory. torch.hub. sentence_transformers.SentenceTransformer.__init__",
        "from_pretrained load_state_dict load_file load_model load_weights load_checkpoint _load_sbert_model",
    ),
    _Signs("import", "importlib._bootstrap _frozen_importlib"),
    _Signs(
        "tokenize",
        "transformers.tokenization_ tokenizers. sentencepiece. tiktoken. nltk.tokenize. spacy.",
        "tokenize",
        "encode_batch",
    ),
    _Signs(
        "decode",
        "PIL. cv2. torchvision.io. torchvision.transforms. albumentations. imageio. skimage. av. decord. torchcodec. "
        "torchaudio. librosa. soundfile. pydicom. json. orjson. gzip. zlib. bz2. lzma. zstandard.",
    ),
    _Signs("loader", "torch.utils.data. tensorflow.python.data."),
    _Signs(COLLECTIVE, "torch.distributed.distributed_c10d. horovod. mpi4py.", compiled="Barrier"),
    _Signs(GPU_WAIT, "", "synchronize block_until_ready item", "streamSynchronize deviceSynchronize"),
    _Signs(READ_BACK, "jax._src.array. cupy.asnumpy", "cpu numpy tolist device_get copy_to_host"),
    _Signs("subprocess", "subprocess. asyncio.subprocess. posix.system posix.wait os.system os.wait"),
    _Signs(
        "workers",
        "multiprocessing. torch.multiprocessing. concurrent. threading. queue. joblib.parallel. ray. asyncio.locks. "
        "asyncio.queues. asyncio.taskgroups. asyncio.threads. asyncio.tasks.wait asyncio.tasks.as_completed.",
        compiled="acquire",
    ),
    _Signs(
        "disk",
        "pyarrow.parquet. pyarrow.dataset. pyarrow.csv. pyarrow._csv. pyarrow.json. pyarrow._json. pyarrow.feather. "
        "pyarrow.orc. pyarrow.ipc. pyarrow.fs. pandas.io. polars.io. h5py. zarr. datasets. tarfile. zipfile. shutil. "
        "glob. pathlib. os.walk posix. numpy.lib._npyio_impl. numpy.lib.npyio. pickle.load _pickle.load io.open "
        "_io.open sqlite3.",
        compiled="read readinto readline readlines fromfile read_all",
    ),
    _Signs("copy", "", "cuda device_put pin_memory", "to copy_"),
    _Signs(
        "launch",
        "torch.nn. torch.autograd. torch.optim. transformers.generation. jax._src.pjit. tensorflow.python.eager. "
        "keras. onnxruntime. vllm.",
    ),
    _Signs("sleep", "time.sleep asyncio.tasks.sleep"),
)
_ROWS = [
    (signs.kind, tuple(signs.modules.split()), set(signs.functions.split()), set(signs.compiled.split()))
    for signs in _SIGNS
]
_KINDS = [*(row[0] for row in _ROWS), "cpu"]
_UNKNOWN = len(_ROWS)
# Where the work begins. Above are the frames of a fork's parent, or the line that starts a flow.
_ENTRIES = (("multiprocessing.process", "_bootstrap"), ("metaflow.task", "run_step"), ("metaflow.cli", "main"))
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
# These never touch a GPU, although they have methods with a tensor's names, such as `tolist`.
_HOST_ONLY = ("numpy.", "pandas.", "pyarrow.", "polars.", "scipy.", "sklearn.")
# On its line, these show that `tolist` gets what has been read back already.
_READS_BACK = frozenset(("cpu", "numpy", "device_get", "asnumpy"))
# Beside a sleep, these show that it polls a worker.
_POLLS = frozenset(("poll", "is_alive", "done", "ready"))


class Activity(NamedTuple):
    kind: str
    order: tuple[int, ...]
    """Its position in the program: the line of each of the user's frames, the outermost first, and between two
    lines the offset of the call."""
    line: UserLine | None
    within: tuple[int, ...] = ()
    """Its position in that line, and in the library call."""
    waited_at: str | None = None
    waited_for: str | None = None
    is_late: bool = False
    """It is a wait, and the sample came late. When that was due, the work before the wait may have been running."""

    @property
    def position(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Sorts as the program runs: in `save(predict(batch))`, the lines of `predict` come before `save`."""
        return (*self.order, *self.within[:1]), self.within[1:]

    def on_behalf_of(self, waiter: "Activity") -> "Activity":
        """This activity of a worker, as the reason for the wait of `waiter`."""
        if self.line is None or waiter.line is None:
            return self if self.line or (self is UNSAMPLED and not waiter.line) else waiter
        # A loader's work is one stage of the loop, however many lines it has.
        if waiter.kind == "loader":
            placed = self._replace(order=waiter.order, within=waiter.within)
        else:
            placed = self._replace(order=(*waiter.order, *waiter.within[:1], *self.order))
        if self.waited_at:
            return placed
        waited_for = waiter.kind if waiter.kind in WAITS_FOR_OTHERS else "workers"
        return placed._replace(waited_at=f"{waiter.line.file}:{waiter.line.line}", waited_for=waited_for)


UNSAMPLED = Activity("unsampled", (), None)
"""Stands for the time in which a process was alive, and had not been asked for samples or had not begun."""


class _Function(NamedTuple):
    code: CodeType
    """Kept so that its id is not reused."""
    owner: str
    """"user", "library", "gpucal", one of its "hook"s, or an "entry"."""
    name: str
    row: int


class StackReader:
    """Turns stacks into activities. It keeps what it has learnt of each function and instruction."""

    def __init__(self) -> None:
        self._functions: dict[int, _Function] = {}
        self._instructions: dict[tuple[int, int], tuple[int, str | None, int]] = {}

    def activity(self, stack: Stack) -> Activity:
        if len(self._functions) + len(self._instructions) > MAX_CACHED:
            self._functions, self._instructions = {}, {}
        known = self._functions
        functions = [known.get(id(frame.f_code)) or self._learn(frame) for frame in stack]
        owners = [function.owner for function in functions]
        end = owners.index("entry") if "entry" in owners else len(owners)
        users = [depth for depth in range(end) if owners[depth] == "user"]
        depth = users[0] if users else end
        _, callee, row = self._instruction(stack[0])
        kind = _KINDS[min([row, *(function.row for function in functions[:depth])])]
        is_on_the_host = depth > 0 and functions[0].name.startswith(_HOST_ONLY)
        kind = "cpu" if is_on_the_host and kind in (GPU_WAIT, READ_BACK, "copy") else kind
        beneath = [one for one in reversed(range(depth)) if owners[one] == "library"]
        if not users or owners[depth - 1 : depth] == ["gpucal"]:
            return Activity(kind, (), None)
        places = [(self._instruction(stack[one])[0], stack[one].f_lasti) for one in reversed(users)]
        order = tuple(chain.from_iterable(places))[:-1]
        called = [functions[one] for one in beneath[:_MAX_WRAPPERS]]
        call = next((one.name for one in (*filter(_is_public, called), *called)), callee)
        call = None if kind == "import" else call  # the line says what it imports, and importlib's names say nothing
        names = (functions[one].code.co_name for one in users)
        name = next((name for name in names if name not in _COMPREHENSIONS), functions[depth].code.co_name)
        line = UserLine(functions[depth].code.co_filename, order[-1], name, call)
        within = tuple(stack[one].f_lasti for one in (depth, *beneath[:_LIBRARY_DEPTH]))
        above = [_KINDS[function.row] for function in functions[depth:end]]
        # Lightning calls `training_step` from the optimizer, but it is a loop's body, and no model's forward pass.
        step = next((one for one in users if functions[one].code.co_name == "training_step"), end)
        is_in_a_model = "launch" in above[: step - depth] and "loader" not in above
        if GPU_WAIT in above or (kind == "cpu" and is_in_a_model and not is_on_the_host):
            kind = GPU_WAIT if GPU_WAIT in above else "launch"
        activity = Activity(kind, order, line, within)
        if "loader" not in above:
            is_in_a_loader = any(_KINDS[functions[one].row] == "loader" for one in beneath)
            return activity._replace(waited_for="loader") if is_in_a_loader else activity
        # The user's dataset, called by a loader that has no workers.
        callers = [one for one in users if one > depth + above.index("loader")]
        activity = activity._replace(kind="cpu") if kind in DRIVES_A_GPU else activity
        if not callers:
            return activity
        order = order[: 2 * len(callers) - 1]
        caller = UserLine(functions[callers[0]].code.co_filename, order[-1], "", None)
        return activity.on_behalf_of(Activity("loader", order, caller, (stack[callers[0]].f_lasti,)))

    def awaiting(self, stack: Stack) -> Activity:
        """Of a suspended coroutine, which does no work: it waits for the network, or for a future of other tasks."""
        activity = self.activity(stack) if stack else Activity("workers", (), None)
        if activity.kind != "cpu":
            return activity
        return activity._replace(kind="download" if activity.line and activity.line.call else "workers")

    def _learn(self, frame: FrameCopy) -> _Function:
        code, name = frame.f_code, frames.name_of(frame)
        if frames.is_user_code(frame):  # its name says nothing, unless it wraps a wait for the GPU
            is_a_wait = code.co_name in ("synchronize", "block_until_ready")
            owner, row = "user", _KINDS.index(GPU_WAIT) if is_a_wait else _UNKNOWN
        elif (frames.module_of(frame), code.co_name) in _ENTRIES:
            owner, row = "entry", _UNKNOWN
        elif name.startswith("gpucal_"):
            owner, row = "hook" if name.startswith("gpucal_flow.workload.") else "gpucal", _UNKNOWN
        else:  # a module that is being imported is not doing its job yet
            owner, row = "library", _UNKNOWN if code.co_name == "<module>" else _row_of(name, False)
        self._functions[id(code)] = function = _Function(code, owner, name, row)
        return function

    def _instruction(self, frame: FrameCopy) -> tuple[int, str | None, int]:
        """Its line, what it calls, and that call's row."""
        key = (id(frame.f_code), frame.f_lasti)
        if key not in self._instructions:
            line, callee = frames.line_at(frame), frames.callee_at(frame)
            row = _row_of(callee, True) if callee else _UNKNOWN
            if _KINDS[row] == "sleep" and _POLLS & frames.names_on(frame, line - 2, line):
                row = _KINDS.index("workers")
            elif (callee or "").endswith("tolist") and _READS_BACK & frames.names_on(frame, line, line):
                row = _UNKNOWN
            elif _KINDS[row] in ("cpu", "disk") and _reads_a_child(frames.names_on(frame, line, line)):
                row = _KINDS.index("subprocess")
            self._instructions[key] = (line, callee, row)
        return self._instructions[key]


def _reads_a_child(names: set[str]) -> bool:
    return "stdout" in names and "sys" not in names


def _is_public(function: _Function) -> bool:
    name = function.code.co_name
    is_private = name.startswith("_") and not name.endswith("__")
    return not (is_private or "<" in function.name or function.name.startswith(("tqdm.", "importlib.")))


def _row_of(name: str, is_compiled: bool) -> int:
    last = name.rpartition(".")[2]
    for row, (_, modules, functions, compiled) in enumerate(_ROWS):
        if f"{name}.".startswith(modules) or last in functions or (is_compiled and last in compiled):
            return row
    return _UNKNOWN
