"""What timing a training step adds to it, on the CPU."""

import contextlib
import sys
import time
from statistics import median

import torch

import gpucal_flow as gc

STEPS, ROUNDS, BUDGET_US = 500, 40, 30


def step_us(watch):
    """The smallest step that has all three edges, so that ours is a large part of it."""
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    with watch:
        times = []
        for batch in torch.utils.data.DataLoader([weight.detach()] * STEPS, batch_size=None):
            (weight * batch).backward()
            optimizer.step()
            times.append(time.thread_time())
    return 1e6 * (times[-1] - times[100]) / (STEPS - 101)


def main():
    torch.set_num_threads(1)
    pairs = [(step_us(contextlib.nullcontext()), step_us(gc.profile(interval=60))) for _ in range(ROUNDS)]
    alone, added = median(a for a, _ in pairs), median(b - a for a, b in pairs)
    print(
        f"A step of {alone:.0f} us takes {added:.1f} us more (x{1 + added / alone:.2f}); the budget is {BUDGET_US} us."
    )
    return added > BUDGET_US


if __name__ == "__main__":
    sys.exit(main())
