"""under_faults.py in PyTorch: the same model, batch and log, with DDP and a checkpoint every 15 steps."""

import os
import time
from pathlib import Path

import torch
from torch import distributed, nn

ROWS, BATCH, SAVE_EVERY = 1437, 64, 15

rank, start = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
Path(f"pid-{rank}").write_text(str(os.getpid()))
store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
# The agent's store outlives a restart, and gloo would find the addresses of the last workers in it.
distributed.init_process_group("gloo", store=distributed.PrefixStore(start, store), rank=rank, world_size=2)
torch.manual_seed(0)
x, y = torch.rand(ROWS, 1, 8, 8), torch.randint(10, (ROWS,))
body = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()]
model = nn.Sequential(*body, nn.Linear(512, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10))
optimizer, first = torch.optim.Adam(model.parameters()), 0
if Path("saved.pt").exists():
    saved = torch.load("saved.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"]
parallel = nn.parallel.DistributedDataParallel(model)
for step in range(first + 1, 10**6):
    rows = torch.randint(ROWS, (BATCH // 2,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(parallel(x[rows]), y[rows]).backward()
    optimizer.step()
    if rank == 0:
        with open("steps", "a") as log:
            log.write(f"{start} {step} 2 {time.time()}\n")
        if step % SAVE_EVERY == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "next.pt")
            os.replace("next.pt", "saved.pt")
