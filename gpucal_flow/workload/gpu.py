"""The GPU that a process trains on: which it is, its clock and its allocator."""

from dataclasses import replace
from typing import Any

from gpucal_flow.model.training import Rank
from gpucal_flow.workload.allocator import Allocator
from gpucal_flow.workload.cuda import CudaClock
from gpucal_flow.workload.tracker import Tracker


class TrainingGpu:
    def __init__(self, torch: Any, tracker: Tracker) -> None:
        self._torch = torch
        self._tracker = tracker
        self._allocator = Allocator(torch.cuda)
        self._clock: CudaClock | None = None
        self._device: Any = None
        self._uuid: str | None = None

    def follow_weights(self, weights_on: Any) -> Any:
        """Returns the device that computes with weights which are there."""
        torch, ranks, device = self._torch, self._torch.distributed, weights_on
        # DeepSpeed and FSDP can keep the optimizer's weights on the CPU, in a job whose ranks are GPUs.
        has_ranks = torch.cuda.is_initialized() and ranks.is_available() and ranks.is_initialized()
        if device.type == "cpu" and has_ranks and "nccl" in ranks.get_backend():
            device = torch.device("cuda", torch.cuda.current_device())
        if device.type == "cuda" and self._device is None:
            self._follow(device)
        return device

    def follow_current_device(self) -> None:
        """For a loop with no optimizer to say where it computes."""
        cuda = self._torch.cuda
        if self._device is None and cuda.is_initialized():
            device = self._torch.device("cuda", cuda.current_device())
            if self._allocator.read(device) is not None:  # on a GPU that is not in use, an event would start CUDA
                self._follow(device)

    def follow_call(self, device: Any) -> bool:
        """For a model's call in an inference. Returns whether its work is timed where it is done."""
        if device.type == "cuda" and self._device is None:
            self._follow(device)
        if self._clock:
            self._clock.follow_this_thread()
        return bool(device.type == "cpu" or device == self._device)

    def batch_ended(self, count: int) -> None:
        if self._clock and not self._tracker.is_by_hand:
            self._allocator.step_ended(self._device, count)

    def restart(self) -> None:
        """When a training begins: the models that were called before it may be on another GPU than the optimizer."""
        if self._clock and not self._tracker.is_by_hand:
            self._clock.give_up_unread()
            self.close()
            self._clock = self._device = self._uuid = None
            self._allocator.restart()

    def step_ended(self) -> None:
        if self._clock:
            self._allocator.step_ended(self._device, self._tracker.count)
            if self._clock.has_captured_a_step:
                self._tracker.catch_up().has_hidden_steps = True

    def read(self) -> None:
        """For the end of the work. Steps that the GPU has yet to finish are counted, and not timed."""
        self._allocator.read_every_device()
        if self._tracker.gpu:
            self._tracker.gpu.read()

    def close(self) -> None:
        self._tracker.gpu = None
        if self._clock:
            self._clock.close()

    def describe(self, rank: Rank) -> Rank:
        rank = self._allocator.describe(rank)
        if self._clock is None:
            return rank
        last_s = max(rank.last_s or 0, round(self._clock.stepped_s - self._tracker.origin_s, 3))
        return replace(rank, gpu=self._uuid, clock="cuda", last_s=last_s)

    def _follow(self, device: Any) -> None:
        cuda = self._torch.cuda
        self._device = device
        self._tracker.gpu = self._clock = CudaClock(cuda, device, self._tracker.clock)
        if uuid := getattr(cuda.get_device_properties(device), "uuid", None):
            self._uuid = f"GPU-{uuid}"
