"""Train on several GPUs with PyTorch's DistributedDataParallel, or on the CPU where there are none.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

The model learns the mean of each sequence in a ragged batch. Every rank takes its share of the batch.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from cuprnn.torch import LSTM

STEPS, BATCH, WIDTH = 12, 48, 4


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = LSTM(WIDTH, 32, num_layers=2, batch_first=True, output="last")
        self.head = torch.nn.Linear(32, WIDTH)

    def forward(self, x: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        return self.head(self.lstm(x, lengths=lengths)[0])


def loss_of(model: torch.nn.Module, update: int, share: slice, device: str) -> torch.Tensor:
    """The loss on a share of the batch that all ranks draw alike for this update."""
    generator = torch.Generator().manual_seed(update)
    x = torch.randn(BATCH, STEPS, WIDTH, generator=generator)[share]
    lengths = torch.randint(1, STEPS + 1, (BATCH,), generator=generator)[share].tolist()
    means = torch.stack([sequence[:length].mean(0) for sequence, length in zip(x, lengths, strict=True)])
    return torch.nn.functional.mse_loss(model(x.to(device), lengths), means.to(device))


def train(device: str, updates: int, gradients_file: str | None) -> None:
    rank, share = dist.get_rank(), slice(dist.get_rank(), None, dist.get_world_size())

    torch.manual_seed(0)
    model = Model().to(device)
    parallel = DistributedDataParallel(model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for update in range(updates):
        optimiser.zero_grad()
        loss = loss_of(parallel, update, share, device)
        loss.backward()
        optimiser.step()
        if rank == 0 and update % 20 == 0:
            print(f"update {update:4} on {device}: loss {loss.item():.4f}")
    if rank == 0 and gradients_file:
        torch.save({name: p.grad for name, p in model.named_parameters()}, gradients_file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--cpu", action="store_true", help="leave the GPUs alone")
    parser.add_argument("--gradients", metavar="FILE", help="save the last update's averaged gradients")
    arguments = parser.parse_args()

    on_gpu = not arguments.cpu and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    # The wrapper must be gone before the group is, or Gloo can hang at exit. So it lives in a function.
    train(device, arguments.updates, arguments.gradients)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
