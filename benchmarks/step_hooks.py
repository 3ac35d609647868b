"""What timing a training step, or a batch of inference, adds to it on the CPU."""

import functools
import sys
import time
from statistics import median, quantiles

import torch

import gpucal_flow as gc
from tests.support.waiting import until

# The steps that are counted hold whole batches of the tracker's folding, and rounds are short so that the two halves
# of each meet a machine of the same speed.
WARM_UP_STEPS, STEPS, ROUNDS, BUDGET_US = 100, 256, 50, 30
BATCHES = {
    "a tensor": lambda: torch.ones(1),
    "32 lists of 2,048 numbers": lambda: [[1] * 2048 for _ in range(32)],
    "a dictionary of 1,000 lists": lambda: {key: [1] for key in range(1000)},
}

# Each layer of an inference costs a look-up, so its budget grows with the model. A layer's own call takes 5 us or more.
BATCH_BUDGET_US, LAYER_BUDGET_US, LAYERS = 60, 0.4, 300


class Model(torch.nn.Module):
    """Its layers do nothing, so that ours is a large part of its call."""

    def __init__(self, layers):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.layers = [torch.nn.Identity() for _ in range(layers)]

    def forward(self, input_ids=None, attention_mask=None):
        for layer in self.layers:
            layer(None)
        return self.weight * self.weight


def step_us(device, batch, model=None):
    """The smallest step that has all three edges, so that ours is a large part of it."""
    weight = model.weight if model else torch.ones(1, requires_grad=True, device=device)
    optimizer = torch.optim.SGD([weight], lr=0)
    times = []
    for _ in torch.utils.data.DataLoader(range(WARM_UP_STEPS + STEPS), batch_size=None, collate_fn=lambda _: batch):
        (model() if model else weight * weight).backward()
        optimizer.step()
        times.append(time.thread_time())
    return 1e6 * (times[-1] - times[-1 - STEPS]) / STEPS


@torch.inference_mode()
def batch_us(model, inputs):
    times = []
    for _ in range(WARM_UP_STEPS + STEPS):
        model(**inputs)
        times.append(time.thread_time())
    return 1e6 * (times[-1] - times[-1 - STEPS]) / STEPS


def one_round(device="cpu", batch=BATCHES["a tensor"], model=None):
    return alone_and_watched(functools.partial(step_us, device, batch(), model), {"data", "backward", "optimizer"})


def inference_round(model):
    tokens = torch.ones(32, 128, dtype=torch.long)
    inputs = {"input_ids": tokens, "attention_mask": tokens}
    return alone_and_watched(functools.partial(batch_us, model.eval(), inputs), {"data", "forward"})


def alone_and_watched(timed_us, phases):
    with gc.profile(interval=60) as watch:
        # A sampler's start slows the core beside it. That is paid once a run, and `side_by_side` reports it.
        until(watch, lambda profile: profile.to_dict()["driver"]["state"] != "starting")
        watched_us = timed_us()
    assert watch.result.to_dict()["training"]["phases_s"].keys() >= phases
    return timed_us(), watched_us


def summary(rounds, unit="step", budget_us=BUDGET_US):
    alone = median(alone for alone, _ in rounds)
    low, added, high = quantiles(watched - alone for alone, watched in rounds)
    words = (
        f"A {unit} of {alone:.0f} us takes {added:.1f} us more (x{1 + added / alone:.2f}; half of the rounds: "
        f"{low:.0f} to {high:.0f} us). The budget is {budget_us:g} us."
    )
    return words, added


def main():
    torch.set_num_threads(1)
    is_over = False
    for name, batch in BATCHES.items():
        words, added_us = summary([one_round(batch=batch) for _ in range(ROUNDS)])
        print(f"With {name} as the batch: {words}")
        is_over |= added_us > BUDGET_US
    words, added_us = summary([one_round(model=Model(LAYERS)) for _ in range(ROUNDS)])
    print(f"With a model of {LAYERS} layers: {words}")
    is_over |= added_us > BUDGET_US
    for layers in (0, LAYERS):
        budget_us = BATCH_BUDGET_US + layers * LAYER_BUDGET_US
        words, added_us = summary([inference_round(Model(layers)) for _ in range(ROUNDS)], "batch", budget_us)
        print(f"Inference with masks, and {layers} layers: {words}")
        is_over |= added_us > budget_us
    return is_over


if __name__ == "__main__":
    sys.exit(main())
