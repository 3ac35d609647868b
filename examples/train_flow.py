"""A flow with one profiled step. Run it with: python examples/train_flow.py run"""

import time

from metaflow import FlowSpec, Parameter, current, resources, step

import gpucal_flow as gc
from gpucal_flow import gpu_profile


def train_for(seconds: float) -> None:
    """Stands in for your training loop. Without torch and a GPU, it only waits."""
    deadline = time.monotonic() + seconds
    try:
        import torch
    except ImportError:
        torch = None
    if torch is None or not torch.cuda.is_available():
        time.sleep(max(deadline - time.monotonic(), 0))
        return
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8))).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    while time.monotonic() < deadline:
        loss = model(torch.randn(2048, 4096, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


class TrainFlow(FlowSpec):
    seconds = Parameter("seconds", default=30.0, help="How long to train.")

    @step
    def start(self) -> None:
        self.next(self.train)

    @gpu_profile
    @resources(gpu=1)
    @step
    def train(self) -> None:
        train_for(self.seconds)
        self.trained_in = current.pathspec
        self.next(self.end)

    @step
    def end(self) -> None:
        profile = gc.load(self.trained_in)
        print(f"{self.trained_in}: {profile.status}, on {len(profile.devices)} GPUs")


if __name__ == "__main__":
    TrainFlow()
