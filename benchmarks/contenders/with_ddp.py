"""One worker of PyTorch, with batches cut straight from one tensor on the host.

The last argument is "ddp", "compiled", "global" (for batch statistics) or "fsdp".
DDP runs channels-last with a fused optimizer. FSDP takes neither on the CPU.
"""

import os
import sys

import torch
import torch_models
import workload
from torch import distributed, nn

DEVICE = "cuda" if workload.ON_GPU else "cpu"


def fully_sharded(network: nn.Module) -> nn.Module:
    """A layer of 16 MiB or more is gathered by itself, and the rest together: the fewest collectives that fit."""
    mesh = distributed.init_device_mesh(DEVICE, (run.workers,))
    for layer in network.children():
        if sum(parameter.nbytes for parameter in layer.parameters()) >= 2**24:
            fully_shard(layer, mesh=mesh)
    return fully_shard(network, mesh=mesh)


def read(array: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """For a GPU the rows go straight to pinned memory, from which the copy runs beside the step before."""
    room = torch.empty((len(rows), *array.shape[1:]), dtype=array.dtype, pin_memory=workload.ON_GPU)
    return torch.index_select(array, 0, rows, out=room).to(DEVICE, non_blocking=True)


def step(rows: torch.Tensor) -> torch.Tensor:
    batch, labels = (read(own, rows) for own in (x, y))
    batch = batch if x.ndim == 2 else batch.permute(0, 3, 1, 2)  # stored as channels-last already
    optimizer.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, workload.IS_MIXED):
        loss = nn.functional.cross_entropy(model(batch / 255 if batch.dtype == torch.uint8 else batch), labels.ravel())
    loss.backward()
    optimizer.step()
    return loss.detach()


run = workload.Run()
distributed.init_process_group("nccl" if workload.ON_GPU else "gloo")
if workload.ON_GPU:
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # as JAX has it
worker = distributed.get_rank()
network = nn.Sequential(*torch_models.layers(run.model)).to(DEVICE)
if sys.argv[5] == "fsdp":
    from torch.distributed.fsdp import fully_shard

    model = fully_sharded(network)
    fastest = {"foreach": True}
else:
    network = network.to(memory_format=torch.channels_last)
    unsynced = {"forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers": False}
    size = float(os.environ.get("BENCHMARK_BUCKET_MIB", 0)) or None
    model = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True, bucket_cap_mb=size, **unsynced)
    model = torch.compile(model) if sys.argv[5] == "compiled" else model
    fastest = {"fused": True}
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
if run.model == "recommender":
    optimizer = torch.optim.Adagrad(trained, workload.RATE, initial_accumulator_value=0.1)
else:
    optimizer = torch.optim.SGD(trained, workload.RATE, momentum=workload.MOMENTUM, **fastest)
x, y = map(torch.from_numpy, run.data())
float(step(torch.arange(worker, workload.BATCH, run.workers)))
run.first_step_done()
for epoch in range(workload.EPOCHS):
    run.begin_epoch()
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(epoch))
    total = float(sum(step(rows[worker :: run.workers]) for rows in order.split(workload.BATCH)))
    run.end_epoch()
run.report(worker, sum(parameter.numel() for parameter in trained), total / run.steps)
distributed.barrier()
os._exit(0)  # gloo's threads sometimes abort an orderly exit
