"""The user's lines that ran while the GPUs idled. Field names are the stored keys."""

from dataclasses import dataclass, field

# By an IdleLine's `kind`, what to call it. A later release may add kinds.
KIND_LABELS = {
    "download": "network",
    "disk": "disk",
    "decode": "decoding",
    "tokenize": "tokenising",
    "load-model": "loading a model",
    "compile": "compiling",
    "save": "saving",
    "import": "importing",
    "loader": "data loader",
    "workers": "waiting for workers",
    "subprocess": "waiting for a subprocess",
    "sleep": "sleeping",
    "copy": "copying",
    "launch": "launching kernels",
    "cpu": "CPU work",
}


@dataclass(frozen=True)
class IdleLine:
    """One line of the user's code, and the idle GPU time that is charged to it."""

    file: str
    """The file's name alone: its folder may name a person."""
    line: int
    function: str
    text: str | None
    """With its string literals blanked and no comment. None if the source could not be read."""
    idle_gpu_s: float
    idle_usd: float | None = None
    idle_s: float | None = None
    """`idle_gpu_s` by the wall clock: for each of the GPUs that were judged."""
    kind: str = "cpu"
    """What it mostly did: a key of KIND_LABELS."""
    call: str | None = None
    """The library call that it was mostly in, such as "pyarrow.parquet.read_table"."""
    waited_at: str | None = None
    """If it ran in a worker or a child: the "file:line" that waited for it."""
    waited_for: str | None = None
    """Whose work it is, if not the main thread's own: "loader", "workers" or "subprocess"."""
    spans_s: list[list[float]] = field(default_factory=list)
    """Where in the run it fell. In a loop, a span holds other lines' time too."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"
