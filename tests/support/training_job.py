"""A real training loop with planted delays: `training_job.py loader=0.03 optimizer=0.005 ...`, in seconds."""

import itertools
import os
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset

BATCH = 4


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(context, values, forward_s, backward_s):
        context.backward_s = backward_s
        time.sleep(forward_s)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.backward_s)
        return gradient, None, None


class Model(torch.nn.Module):
    def __init__(self, forward_s, backward_s):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
        self.delays_s = (forward_s, backward_s)

    def forward(self, inputs):
        return Slow.apply(self.layer(inputs), *self.delays_s)


class SlowSgd(torch.optim.SGD):
    delay_s = 0.0

    def step(self, closure=None):
        time.sleep(self.delay_s)
        return super().step(closure)


class Batches(Dataset):
    def __init__(self, steps, delay_s):
        self.values, self.delay_s, self.fetches = torch.randn(steps * BATCH, 8), delay_s, itertools.count()

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        if next(self.fetches) % BATCH == 0:
            time.sleep(self.delay_s)
        return self.values[index]


def train(steps=55, loader=0.0, forward=0.0, backward=0.0, optimizer=0.0, wrap=lambda model: model):
    torch.manual_seed(0)
    model, losses = wrap(Model(forward, backward)), []
    sgd = SlowSgd(model.parameters(), lr=0.01)
    sgd.delay_s = optimizer
    for batch in DataLoader(Batches(int(steps), loader), batch_size=BATCH, shuffle=True):
        loss = model(batch).pow(2).mean()
        loss.backward()
        sgd.step()
        sgd.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    options = {name: float(value) for name, value in (argument.split("=") for argument in sys.argv[1:])}
    slow_rank = options.pop("slow_rank", None)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        options["wrap"] = torch.nn.parallel.DistributedDataParallel
        if torch.distributed.get_rank() == slow_rank:
            options["forward"] += 0.06
    train(**options)
