"""The variables that Slurm's manual lists for a batch script and for srun's tasks."""

import itertools


def batch_variables(tasks_by_node, nodes):
    return {
        "SLURM_JOB_ID": "4711",
        "SLURM_JOB_NODELIST": nodes,
        "SLURM_JOB_NUM_NODES": str(len(tasks_by_node)),
        "SLURM_NTASKS": str(sum(tasks_by_node)),
        "SLURM_TASKS_PER_NODE": _compressed(tasks_by_node),
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
        "SLURM_NODEID": "0",
    }


def task_variables(rank, tasks_by_node, nodes="node08"):
    node, local_rank = [(node, task) for node, tasks in enumerate(tasks_by_node) for task in range(tasks)][rank]
    return batch_variables(tasks_by_node, nodes) | {
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": nodes,
        "SLURM_STEP_NUM_NODES": str(len(tasks_by_node)),
        "SLURM_STEP_NUM_TASKS": str(sum(tasks_by_node)),
        "SLURM_STEP_TASKS_PER_NODE": _compressed(tasks_by_node),
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(local_rank),
        "SLURM_NODEID": str(node),
    }


def _compressed(counts):
    runs = ((count, len(list(same))) for count, same in itertools.groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
