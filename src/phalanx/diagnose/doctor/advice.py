"""Holds the advice for each kind of finding, which applies whatever the job was trained with."""

ADVICE: dict[str, str] = {
    "rank_exception": "Fix the code or the input that the traceback points to. Later errors on other ranks follow "
    "from this one.",
    "rank_killed": "Look on that node for who ended the process: `dmesg -T` shows the kernel's out-of-memory killer "
    "and segmentation faults, and `sacct -j JOB` shows the scheduler's limits.",
    "missing_rank": "Read that rank's own log and stack (`py-spy dump --pid PID`), and its node's `dmesg -T`. It "
    "crashed, is stuck outside communication, or took a branch that skips the operation.",
    "collective_mismatch": "Make every rank of a group issue the same operations in the same order, with the same "
    "shapes and types. Look for a branch on the rank or on the data. TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call.",
    "p2p_stall": "Give each send a receive of the same size, in the same order on both ranks, and put transfers "
    "that cross in one batch_isend_irecv. If they do pair up, check both GPUs and the link between them.",
    "straggler": "Compare that rank's node with the others: GPU clocks and temperature, other processes, data "
    "loading, and the size of its batches.",
    "timeout": "The ranks that report a timeout were waiting, so look at those that do not. Run again with "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1 and TORCH_FR_BUFFER_SIZE=2000, and give the dumps to the doctor. Raise the timeout "
    "only if one rank has long work of its own, such as saving.",
    "cuda_oom": "Use a smaller micro-batch or shorter sequences, use activation checkpointing, or shard or offload "
    "more state. Check with nvidia-smi that no other process holds the GPU.",
    "host_oom": "Ask for more host memory, or use less: fewer loader workers, less offloading to the CPU, and no "
    "whole copy of the model or the data in each rank.",
    "cuda_error": "Run again with CUDA_LAUNCH_BLOCKING=1 to see the call at fault, and check its indices and devices. "
    "If it is always the same GPU, look for Xid lines in that node's `dmesg -T`.",
    "gpu_hardware": "Take that node out of the job and resume from the last checkpoint. Give its administrator the "
    "output of `nvidia-smi -q` and the Xid lines of `dmesg -T`.",
    "duplicate_gpu": "Start no more ranks on a node than it has GPUs, and call torch.cuda.set_device(LOCAL_RANK) "
    "before the first collective. Check CUDA_VISIBLE_DEVICES.",
    "port_in_use": "End the earlier job that holds the port (`ss -ltnp` names it), or choose another with "
    "--master-port. On one node, torchrun --standalone picks a free one.",
    "rendezvous_timeout": "Check that every node started, with the same number of nodes, address and port, and that "
    "each can reach that address and port through any firewall.",
    "wrong_interface": "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface on which all nodes reach each "
    "other (`ip -br address` lists them), not loopback or a container's bridge.",
    "infiniband": "Check the ports of the nodes named (`ibstat`), `ulimit -l`, NCCL_IB_HCA and NCCL_IB_GID_INDEX. If "
    "the job runs with NCCL_IB_DISABLE=1, the fabric or its setup is at fault.",
    "shm_too_small": "Enlarge /dev/shm (docker run --shm-size=16g or --ipc=host; in Kubernetes, an emptyDir with "
    "medium Memory), or use fewer loader workers.",
    "disk_full": "Free space or quota, or write elsewhere and keep fewer checkpoints. Do not trust a checkpoint that "
    "was being written.",
    "time_limit": "Resume from the last checkpoint. Ask for more time, or save and stop before the limit "
    "(sbatch --signal=USR1@600 gives notice).",
    "preemption": "Resume from the last checkpoint. Save on SIGTERM, and let the scheduler requeue the job.",
    "nan_loss": "Resume from a checkpoint before that step, with a lower learning rate, gradient clipping, and bf16 "
    "in place of fp16. Check that step's batch for bad values and for samples with no labels.",
    "loss_scale_collapse": "Gradients overflow at every scale, so the model makes infinities. Resume from a "
    "checkpoint before that step, in bf16 or with a lower learning rate.",
    "divergence": "Do not use weights saved after that step. Resume from before it with a lower learning rate, a "
    "longer warm-up and gradient clipping.",
    "model_not_saved": "Set stage3_gather_16bit_weights_on_model_save to true. If a DeepSpeed checkpoint was "
    "written, its zero_to_fp32.py recovers the weights.",
}
