"""A step that keeps its GPUs waiting at two of its lines. `make demo` runs it."""

import gzip
import os
import shlex
import time
from collections.abc import Iterator

from metaflow import FlowSpec, Parameter, resources, step

from gpucal_flow import gpu_profile

# The simulated scenario "slow-input" keeps the same timetable.
LOAD_S, TOKENISE_S, BATCH_S = 8, 3, 5
ARCHIVE = gzip.compress(b"the quick brown fox jumps over the lazy dog " * 100_000)


def until(deadline_s: float) -> Iterator[None]:
    while time.monotonic() < deadline_s:
        yield


def synchronize(deadline_s: float) -> None:
    """Waits for the simulated GPUs, as torch.cuda.synchronize would."""
    time.sleep(max(deadline_s - time.monotonic(), 0))


def run_model(deadline_s: float) -> None:
    """Stands in for your model. Without torch and a GPU, it only waits."""
    try:
        import torch
    except ImportError:
        torch = None
    if torch is None or not torch.cuda.is_available():
        synchronize(deadline_s)
        return
    weights = torch.randn(4096, 4096, device="cuda")
    for _ in until(deadline_s):
        (weights @ weights).sum().item()


class EmbedFlow(FlowSpec):
    batches = Parameter("batches", default=5, help="Each takes 5 s.")

    @step
    def start(self) -> None:
        self.next(self.embed)

    @gpu_profile
    @resources(gpu=4 if "GPUCAL_SIMULATE" in os.environ else 1)
    @step
    def embed(self) -> None:
        loaded_s = time.monotonic() + LOAD_S
        for _ in until(loaded_s):
            corpus = gzip.decompress(ARCHIVE)
        text = corpus[:20_000].decode()
        for start_s in (loaded_s + BATCH_S * batch for batch in range(self.batches)):
            for _ in until(start_s + TOKENISE_S):
                tokens = shlex.split(text)
            run_model(start_s + BATCH_S)
        print(f"Embedded {self.batches} batches of {len(tokens):,} tokens")
        self.next(self.end)

    @step
    def end(self) -> None:
        pass


if __name__ == "__main__":
    EmbedFlow()
