"""One stage of `torch.distributed.pipelining`, under its one-forward-one-backward schedule. Each has as many layers."""

import os

import torch
import torch_models
import workload
from torch import distributed, nn
from torch.distributed import pipelining

run = workload.Run()
distributed.init_process_group("gloo")
worker, layers = distributed.get_rank(), torch_models.layers(run.model)
parameters, is_last = sum(own.numel() for own in nn.Sequential(*layers).parameters()), worker == run.workers - 1
layers = nn.Sequential(*layers[worker * len(layers) // run.workers : (worker + 1) * len(layers) // run.workers])
stage = pipelining.PipelineStage(layers, worker, run.workers, torch.device("cpu"))
schedule = pipelining.Schedule1F1B(stage, 4 * run.workers, nn.functional.cross_entropy)
optimizer = torch.optim.SGD(layers.parameters(), workload.RATE, momentum=workload.MOMENTUM, fused=True)
x, y = map(torch.from_numpy, run.data())


def step(rows: torch.Tensor) -> float:
    optimizer.zero_grad()
    losses: list[torch.Tensor] = []
    schedule.step(*[x[rows]] * (not worker), **{"target": y[rows], "losses": losses} if is_last else {})
    optimizer.step()
    return float(torch.stack(losses).detach().mean()) if losses else 0.0


step(torch.arange(workload.BATCH))
run.first_step_done()
for epoch in range(workload.EPOCHS):
    run.begin_epoch()
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(epoch))
    total = sum(map(step, order.split(workload.BATCH)))
    run.end_epoch()
run.report(worker, parameters, total / run.steps)
distributed.barrier()
os._exit(0)  # gloo's threads sometimes abort an orderly exit
