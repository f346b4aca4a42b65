"""One worker of PyTorch's FSDP2 on a model of transformers. Its arguments are a JSON object of settings.

As PyTorch's tutorial has it, each block is sharded by itself and then the rest, and the optimizer comes after. Each row
is one document, so attention needs no mask. It saves nothing.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers
from torch import distributed
from torch.distributed.fsdp import fully_shard

given = json.loads(sys.argv[1])
device = "cuda" if torch.cuda.is_available() else "cpu"
distributed.init_process_group("nccl" if device == "cuda" else "gloo")
worker, workers = distributed.get_rank(), distributed.get_world_size()
if device == "cuda":
    torch.set_float32_matmul_precision("high")  # as JAX has it
words = transformers.AutoTokenizer.from_pretrained(given["model"])
texts = [json.loads(line)["text"] for line in Path(given["data"]).read_text().splitlines()]
rows = torch.tensor([[*ids, words.eos_token_id] for ids in words(texts)["input_ids"]])
model = transformers.AutoModelForCausalLM.from_pretrained(given["model"], dtype=torch.float32, use_cache=False).train()
mesh = distributed.init_device_mesh(device, (workers,))
for block in (own for own in model.modules() if type(own).__name__ in model._no_split_modules):
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
losses, ends = [], []
for batch in rows.split(given["batch"]):
    own = batch[worker::workers].to(device)
    loss = model(own, labels=own).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    ends.append(time.perf_counter())
if worker == 0:
    result = {"losses": losses, "tokens_per_second": rows[given["batch"] :].numel() / (ends[-1] - ends[0])}
    result |= {"tokens": rows.numel(), "trainable_parameters": sum(own.numel() for own in model.parameters())}
    Path(given["folder"], "results.json").write_text(json.dumps(result))
distributed.barrier()
os._exit(0)  # gloo's threads sometimes abort an orderly exit
