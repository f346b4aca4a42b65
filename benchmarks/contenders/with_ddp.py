"""One worker of PyTorch on gloo, with batches cut straight from one tensor.

The last argument is "ddp" or "fsdp". DDP runs channels-last with a fused optimizer. FSDP takes neither on the CPU.
"""

import itertools
import os
import sys

import torch
import workload
from torch import distributed, nn


class Block(nn.Module):
    def __init__(self, before: int, filters: int) -> None:
        super().__init__()
        stride = filters // before
        self.body = nn.Sequential(convolve(before, filters, 3, stride), nn.ReLU(True), convolve(filters, filters, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else convolve(before, filters, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


class Transformer(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(workload.TOKENS, width), nn.Parameter(torch.zeros(length, width))
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        blocks = (
            nn.TransformerEncoderLayer(width, workload.HEADS, 4 * width, **options) for _ in range(workload.BLOCKS)
        )
        self.blocks = nn.Sequential(*blocks)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.blocks(self.tokens(tokens) + self.positions).mean(1)


def convolve(before: int, filters: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, filters, size, stride, size // 2, bias=False), nn.BatchNorm2d(filters))


def layers(name: str) -> list[nn.Module]:
    if name in workload.HIDDEN:
        pairs = itertools.pairwise([784, *workload.HIDDEN[name], 10])
        return [layer for sizes in pairs for layer in (nn.Linear(*sizes), nn.ReLU(True))][:-1]
    if name == "transformer":
        return [Transformer(*workload.SHAPES[name], workload.WIDTH), nn.Linear(workload.WIDTH, 10)]
    if name == "cnn":
        stages = [(nn.Conv2d(*sizes, 5, padding=2), nn.ReLU(True), nn.MaxPool2d(2)) for sizes in ((1, 32), (32, 64))]
        return [*stages[0], *stages[1], nn.Flatten(), nn.Linear(3136, 1024), nn.ReLU(True), nn.Linear(1024, 10)]
    widths = (16, 16, 16, 32, 32, 32, 64, 64, 64)
    blocks = map(Block, (16, *widths), widths)
    return [convolve(3, 16, 3, 1), nn.ReLU(True), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]


def fully_sharded(network: nn.Module) -> nn.Module:
    """A layer of 16 MiB or more is gathered by itself, and the rest together: the fewest collectives that fit."""
    mesh = distributed.init_device_mesh("cpu", (run.workers,))
    for layer in network.children():
        if sum(parameter.nbytes for parameter in layer.parameters()) >= 2**24:
            fully_shard(layer, mesh=mesh)
    return fully_shard(network, mesh=mesh)


def step(rows: torch.Tensor) -> torch.Tensor:
    batch = x[rows] if x.ndim == 2 else x[rows].permute(0, 3, 1, 2)  # stored as channels-last already
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(batch), y[rows])
    loss.backward()
    optimizer.step()
    return loss.detach()


run = workload.Run()
distributed.init_process_group("gloo")
worker = distributed.get_rank()
network = nn.Sequential(*layers(run.model))
if sys.argv[5] == "fsdp":
    from torch.distributed.fsdp import fully_shard

    model = fully_sharded(network)
    fastest = {"foreach": True}
else:
    network = network.to(memory_format=torch.channels_last)
    model = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True, forward_sync_buffers=False)
    fastest = {"fused": True}
optimizer = torch.optim.SGD(model.parameters(), workload.RATE, momentum=workload.MOMENTUM, **fastest)
x, y = map(torch.from_numpy, run.data())
step(torch.arange(worker, workload.BATCH, run.workers))
run.first_step_done()
for epoch in range(workload.EPOCHS):
    run.begin_epoch()
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(epoch))
    total = sum(step(rows[worker :: run.workers]) for rows in order.split(workload.BATCH))
    run.end_epoch()
run.report(worker, sum(parameter.numel() for parameter in model.parameters()), float(total) / run.steps)
distributed.barrier()
os._exit(0)  # gloo's threads sometimes abort an orderly exit
