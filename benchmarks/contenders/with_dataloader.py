"""One worker's share of the images through PyTorch's DataLoader, with so many processes of its own."""

import os
import sys

import crops
import torch

torch.set_num_threads(1)
rows, processes = crops.Crops(), int(sys.argv[2])
own = torch.utils.data.DistributedSampler(rows, int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]))
options = {"num_workers": processes, "persistent_workers": processes > 0}
crops.report(torch.utils.data.DataLoader(rows, crops.BATCH, sampler=own, **options))
