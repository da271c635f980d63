#!/bin/bash
# Fine-tunes on two nodes, with one task for each rank:
#
#   sbatch examples/slurm/train.sbatch job.yaml [key=value ...]
#   sbatch --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 examples/slurm/train.sbatch job.yaml
#
# Submit it with `phalanx` on the PATH, and with the job's output_dir on a file system that every node mounts.
# Exit code 75 means that the job saved a checkpoint before its time limit. Submit it again to resume.
#
#SBATCH --job-name=phalanx
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00

# srun kills the tasks if it gets SIGTERM itself, so this shell stays alive to absorb the batch script's SIGTERM.
trap : TERM

# Slurm leaves the other tasks running when one fails; --wait ends them a minute later. --kill-on-bad-exit would
# take the first 75 for a failure, and replace the exit code. Some releases do not pass --cpus-per-task on to srun.
srun --wait=60 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" phalanx train "$@"
