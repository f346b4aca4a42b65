#!/bin/bash
# From a checkout on a shared file system, with instep on the PATH: sbatch examples/slurm.sbatch
#SBATCH --job-name=instep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=01:00:00
# SIGTERM, three minutes before the time runs out, makes the job save and exit. Submit it again to carry on.
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append

# One launcher on each node. With GPUs, ask for them with --gpus-per-node and give --workers that number.
srun instep launch --workers 1 --max-restarts 3 examples/resumable.py runs/backup
