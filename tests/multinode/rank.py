"""One rank of a real gloo job. The rank in SLOW_RANK has a slow loader, KILLED_RANK dies, and STUCK_RANK hangs."""

import os
import signal
import time

import torch
import torch.distributed as dist


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 70

    def __getitem__(self, index):
        if os.environ["RANK"] == os.environ.get("SLOW_RANK"):
            time.sleep(0.06)
        if os.environ["RANK"] == os.environ.get("KILLED_RANK") and index == 60:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.ones(8)


def train():
    dist.init_process_group("gloo")
    if os.environ["RANK"] == os.environ.get("STUCK_RANK"):
        time.sleep(3600)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in torch.utils.data.DataLoader(Samples()):
        model(batch).sum().backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    train()
