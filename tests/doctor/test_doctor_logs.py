"""Logs in the forms that the tools print. Their verdicts are model-labelled."""

import json
import random

import pytest

from phalanx.diagnose.doctor import examine
from phalanx.diagnose.doctor.advice import ADVICE
from phalanx.diagnose.doctor.logs import prefilter
from phalanx.diagnose.doctor.signatures import classify, table

pytestmark = pytest.mark.timeout(60)

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 79.15 GiB"
CLOSED = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4242"
BANNER = "W0101 10:00:00.000000 7 torch/distributed/run.py:766] Setting OMP_NUM_THREADS environment variable for each\n"
FINISHED = "{'train_runtime': 91.2, 'train_samples_per_second': 1.1, 'train_loss': 1.9, 'epoch': 1.0}\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 77 ON gpu3 CANCELLED AT 2025-01-01T10:00:00 DUE TO TIME LIMIT ***\n"
TAKEN = "[W socket.cpp:436] The server socket has failed to bind to [::]:29500 (errno: 98 - Address already in use).\n"
NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled system error\n"
IB = (
    "gpu1:34:39 [4] transport/net_ib.cc:1295 NCCL WARN NET/IB : Got completion from peer 10.0.0.2<5486> with error 12\n"
)


def traceback(exception, prefix="", source="step(batch)"):
    lines = [
        "Traceback (most recent call last):",
        '  File "/job/train.py", line 41, in main',
        f"    {source}",
        '  File "/env/lib/python3.11/site-packages/torch/nn/modules/module.py", line 1751, in _call_impl',
        "    return forward_call(*args, **kwargs)",
        "           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^",
        *exception.splitlines(),
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)


def raised(rank, exception):
    return traceback(exception, f"[rank{rank}]: ")


def agent(code=1, local=0, rank=None):
    where = "0101 10:00:00.000000 7 torch/distributed/elastic/multiprocessing/api.py:900]"
    return (
        f"W{where} Sending process 18 closing signal SIGTERM\n"
        f"E{where} failed (exitcode: {code}) local_rank: {local} (pid: 19) of binary: /env/bin/python\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + f"Root Cause (first observed failure):\n[0]:\n  rank      : {local if rank is None else rank} "
        f"(local_rank: {local})\n  exitcode  : {code} (pid: 19)\n"
    )


def timed_out(rank, operation="ALLREDUCE", size=64):
    return (
        f"[rank{rank}]:[E101 10:10:00.1 ProcessGroupNCCL.cpp:632] [Rank {rank}] Watchdog caught collective operation "
        f"timeout: WorkNCCL(SeqNum=808, OpType={operation}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran\n"
    ) + signalled(rank, 811)


def signalled(rank, enqueued):
    return (
        f"[rank{rank}]:[E101 10:10:00.2 ProcessGroupNCCL.cpp:1743] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] "
        f"Received a dump signal due to a collective timeout from rank 0. Last enqueued NCCL work: {enqueued}, "
        "last completed NCCL work: 807.\n"
    )


def steps(losses, first=1, form="step {step}/900 | loss: {loss} | lr: 1e-4\n"):
    return "".join(form.format(step=step, loss=loss) for step, loss in enumerate(losses, first))


def overflows(*scales):
    return "".join(
        f"[INFO] [loss_scaler.py:181:update_scale] [deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: "
        f"{scale}, reducing to {max(1, scale // 2)}\n"
        for scale in scales
    )


def awaiting_the_id(place):
    return (
        f"DistBackendError: [{place}] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d "
        "key-value store by key '0', but store->get('0') got error: wait timeout after 60000ms"
    )


def in_multiprocessing(file, exception):
    return (
        f'Traceback (most recent call last):\n  File "/lib/python3/multiprocessing/{file}", line 9, in f\n{exception}\n'
    )


def root_cause(rank, code):
    return (
        f"Root Cause (first observed failure):\n[0]:\n  host      : b2\n  rank      : {rank} (local_rank: {rank % 8})\n"
        f"  exitcode  : {code} (pid: 19)\n  error_file: <N/A>\n"
    )


def in_an_object_collective(rank, exception):
    return raised(rank, exception).replace("nn/modules/module.py", "distributed/distributed_c10d.py")


EXABYTE = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."
CALM = steps([2.0] * 30)
NOT_SAVED = (
    "torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([3])\n"
    + traceback("PermissionError: [Errno 13] Permission denied").replace("last):", "last): (RANK 3)")
)


@pytest.fixture
def verdict_on(tmp_path):
    def write_and_examine(text):
        (tmp_path / "job.log").write_text(text, "utf-8", newline="")
        return examine([tmp_path / "job.log"])

    return write_and_examine


FAILURES = {
    "a secondary error comes first": (
        raised(0, CLOSED) + raised(3, "ValueError: bad row") + agent(),
        "rank_exception",
        [3],
    ),
    "out of memory on two": (raised(1, OOM) + raised(5, OOM) + raised(0, CLOSED) + agent(), "cuda_oom", [1, 5]),
    "the launcher names the rank": (traceback(OOM) + agent(local=3, rank=11), "cuda_oom", [11]),
    "the launcher names a victim": (traceback(OOM) + traceback(CLOSED) + agent(local=0), "cuda_oom", []),
    "tee": (traceback(OOM, "[default3]:") + agent(local=3, rank=11), "cuda_oom", [11]),
    "srun labels": (traceback(OOM, " 7: "), "cuda_oom", [7]),
    "srun labels nodes": ("1: " + BANNER + traceback(OOM, "1: "), "cuda_oom", []),
    "mpirun": (traceback("KeyError: 'x'", "[1,6]<stderr>:"), "rank_exception", [6]),
    "pdsh": (traceback("KeyError: 'x'", "worker-1: [rank9]: "), "rank_exception", [9]),
    "an unknown prefix": (traceback("KeyError: 'x'", "10:00:01 [pod/train] "), "rank_exception", []),
    "colours": (raised(2, "\x1b[1;35mKeyError\x1b[0m: \x1b[35m'x'\x1b[0m"), "rank_exception", [2]),
    "after a bar": (" 10%|#   | 1/10 [00:01<00:09]\r" + raised(2, "queue.Empty"), "rank_exception", [2]),
    "a log that starts late": ("".join(raised(2, "StopIteration").splitlines(True)[2:]), "rank_exception", [2]),
    "python 2 style assertion": (traceback("AssertionError"), "rank_exception", []),
    "spawn": (
        traceback("torch.multiprocessing.spawn.ProcessRaisedException: ")
        + "\n-- Process 2 terminated with the following error:\n"
        + traceback("IndexError: 9"),
        "rank_exception",
        [2],
    ),
    "a wrapped cause": (
        raised(1, OOM)
        + "[rank1]: The above exception was the direct cause of the following exception:\n"
        + raised(1, "RuntimeError: the step failed"),
        "cuda_oom",
        [1],
    ),
    "a loader's worker": (
        raised(1, "OSError: Caught OSError in DataLoader worker process 0.")
        + "[rank1]: Original "
        + raised(1, "OSError: [Errno 122] Disk quota exceeded").removeprefix("[rank1]: "),
        "disk_full",
        [1],
    ),
    "source that names an error": (
        traceback("KeyError: 'x'", source=f'log(f"{OOM}", row["x"])'),
        "rank_exception",
        [],
    ),
    "sigkill": (raised(0, CLOSED) + agent(-9, 2, 10), "rank_killed", [10]),
    "sigkill, where the launcher saw a victim first": (
        raised(0, CLOSED)
        + agent(1, 0)
        + "  rank      : 1 (local_rank: 1)\n  exitcode  : -9 (pid: 18)\n"
        + "  rank      : 2 (local_rank: 2)\n  exitcode  : -9 (pid: 20)\n",
        "rank_killed",
        [2],
    ),
    "a traceback in the launcher's summary": (
        agent(1, 3, 11) + "  traceback : " + traceback("KeyError: 'x'", "  ").lstrip(),
        "rank_exception",
        [11],
    ),
    "rich's box": (
        "╭─ Traceback (most recent call last) ─╮\n" + f"│ 7 log('{OOM}') │\n" * 400 + "╰─╯\nKeyError: 'x'\n",
        "rank_exception",
        [],
    ),
    "segfault": (agent(-11, 1), "rank_killed", [1]),
    "bash": ("run.sh: line 9:  8156 Killed                  python3 main.py\n", "rank_killed", []),
    "deepspeed's launcher": (
        "[INFO] [launch.py:319:sigkill_handler] Killing subprocess 5\n"
        "[ERROR] [launch.py:325:sigkill_handler] ['python', 'train.py'] exits with return code = -9\n",
        "rank_killed",
        [],
    ),
    "a closed terminal": (
        "W0101 api.py:719] Received 1 death signal, shutting down workers\n"
        + traceback("torch.distributed.elastic.multiprocessing.api.SignalException: Process 7 got signal: 1"),
        "rank_killed",
        [],
    ),
    "killed in a bar": (" 10%|#   | 1/10 [00:01<00:09,  1.00it/s]Killed\n", "rank_killed", []),
    "scancel": (TIME_LIMIT.replace(" DUE TO TIME LIMIT", "") + "srun: error: a1: task 3: Killed\n", "rank_killed", []),
    "a wrong option": (
        "train.py: error: unrecognized arguments: --local-rank=1\n" + agent(2, 1),
        "rank_exception",
        [1],
    ),
    "slurm's oom": (
        agent(-9, 2) + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been\n",
        "host_oom",
        [2],
    ),
    "a task's oom": ("srun: error: gpu1: tasks 2-3: Out Of Memory\n", "host_oom", [2, 3]),
    "malloc": (raised(4, "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried"), "host_oom", [4]),
    "an assertion in a kernel": (
        "Indexing.cu:1289: indexSelectLargeIndex: block: [1,0,0], thread: [64,0,0] Assertion `i < n` failed.\n"
        + raised(2, "RuntimeError: CUDA error: device-side assert triggered")
        + timed_out(0),
        "cuda_error",
        [2],
    ),
    "hardware behind a cuda error": (
        raised(6, "RuntimeError: CUDA error: unspecified launch failure")
        + "kernel: NVRM: Xid (PCI:0000:3b:00): 79, pid=0, GPU has fallen off the bus.\n",
        "gpu_hardware",
        [6],
    ),
    "one gpu twice": (
        raised(
            1,
            NCCL
            + "ncclInvalidUsage: This usually reflects\nLast error:\nDuplicate GPU detected : rank 1 and rank 0 both",
        ),
        "duplicate_gpu",
        [0, 1],
    ),
    "a taken port": (
        TAKEN + traceback("RuntimeError: The server socket has failed to listen (errno: 98 - Address already in use)."),
        "port_in_use",
        [],
    ),
    "a node never came": (
        traceback(
            "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined."
        ),
        "rendezvous_timeout",
        [],
    ),
    "the elastic rendezvous": (
        traceback("torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError"),
        "rendezvous_timeout",
        [],
    ),
    "the first node went away": (
        CALM + traceback("torch.distributed.elastic.rendezvous.api.RendezvousConnectionError: The connection failed."),
        "missing_rank",
        [],
    ),
    "an unreachable address": (
        raised(8, NCCL + "Last error:\nsocketStartConnect: Connect to 172.17.0.1<4576> failed : No route to host")
        + agent(),
        "wrong_interface",
        [],
    ),
    "the fabric": (CALM + IB + timed_out(0) + agent(-6), "infiniband", []),
    "the fabric misses a dead peer": (CALM + IB + agent(-9, 3), "rank_killed", [3]),
    "nccl's shared memory": (
        "a:1:1 [0] misc/shmutils.cc:88 NCCL WARN Error: failed to extend /dev/shm/nccl-W to 96 bytes, error: No space "
        "left on device (28)\n" + traceback(NCCL),
        "shm_too_small",
        [],
    ),
    "the loader's shared memory": (
        raised(0, "RuntimeError: unable to write to file </torch_1_2_3>: No space left on device (28)"),
        "shm_too_small",
        [0],
    ),
    "safetensors": (
        raised(
            0,
            "SafetensorError: Error while serializing: I/O error: No space left on device (os error 28)",
        ),
        "disk_full",
        [0],
    ),
    "the time limit": (CALM + TIME_LIMIT + raised(1, "RuntimeError: interrupted") + agent(-15), "time_limit", []),
    "a hang until the time limit": (CALM + timed_out(0) + TIME_LIMIT, "timeout", []),
    "preemption": (CALM + TIME_LIMIT.replace("TIME LIMIT", "PREEMPTION"), "preemption", []),
    "timeouts alone": (
        timed_out(0) + timed_out(1) + raised(1, "RuntimeError: CUDA error: launch failure") + agent(-6),
        "timeout",
        [],
    ),
    "a rank that lags": (timed_out(0) + timed_out(1) + signalled(2, 807) + agent(-6), "missing_rank", [2]),
    "other sizes": (timed_out(0) + timed_out(1, size=32) + timed_out(2), "collective_mismatch", [1]),
    "a monitored barrier": (
        raised(1, CLOSED) + raised(0, "RuntimeError: [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 9 ms"),
        "missing_rank",
        [2, 3],
    ),
    "a slow gpu": (
        "STRAGGLER DETECTION WARNING: Some GPUs have worse relative performance. Affected ranks: "
        "{StragglerId(rank=5, node='h100-7')}\n" + FINISHED,
        "straggler",
        [5],
    ),
    "megatron's check": (
        traceback("AssertionError: Rank 114: found NaN in local forward loss calculation. Device: 2"),
        "nan_loss",
        [114],
    ),
    "the scale's end": (
        overflows(4, 2)
        + raised(0, "Exception: Current loss scale already at minimum - cannot decrease scale anymore."),
        "loss_scale_collapse",
        [],
    ),
    "stuck at the least scale": (CALM + overflows(4, 2, 1, 1, 1) + FINISHED, "loss_scale_collapse", []),
    "a crash while saving": (CALM + FINISHED + traceback("TypeError: not JSON"), "rank_exception", []),
    "not the error that was survived": (traceback(OOM) + CALM + agent(-9, 1), "rank_killed", [1]),
    "output that was held back": (traceback(OOM) + steps([2.0] * 5) + agent(1, 1), "cuda_oom", [1]),
    "the driver's memory": (raised(1, "RuntimeError: CUDA driver error: out of memory"), "cuda_oom", [1]),
    "cudnn's memory": (raised(1, "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), "cuda_oom", [1]),
    "the driver": (raised(1, "RuntimeError: CUDA driver error: invalid argument"), "cuda_error", [1]),
    "a contained ecc error": ("NVRM: Xid (PCI:0000:3b:00): 94, pid=7, Contained\n", "gpu_hardware", []),
    "a loop's own check": (raised(2, "FloatingPointError: the loss became NaN in epoch 3"), "nan_loss", [2]),
    "a loop that exits": (CALM + "Loss is inf, stopping training\n" + agent(1, 2), "nan_loss", [2]),
    "megatron's rerun": (
        "ERROR:rerun:Unexpected result nan on rank 5 at iteration #9 (message='found NaN in local grad norm')\n"
        + agent(),
        "nan_loss",
        [5],
    ),
    "a nan printed as zero": (steps([1.5] * 9 + [0.0] * 10, form="{{'loss': {loss}, 'epoch': 1}}\n"), "nan_loss", []),
    "a requeue at the time limit": (
        "submitit WARNING - Caught signal SIGUSR2 on a1: this job is timed-out.\n"
        + TIME_LIMIT.replace("TIME LIMIT", "JOB REQUEUE"),
        "time_limit",
        [],
    ),
    "submitit's preemption": ("WARNING - Caught signal SIGUSR2 on a1: this job is preempted.\n", "preemption", []),
    "pbs": ("=>> PBS: job killed: mem 9000kb exceeded limit 8000kb\n", "host_oom", []),
    "lsf": ("TERM_RUNLIMIT: job killed after reaching LSF run time limit.\n", "time_limit", []),
    "mpirun's segfault": (
        "mpirun noticed that process rank 6 with PID 0 on node a1 exited on signal 11 (Segmentation fault).\n",
        "rank_killed",
        [6],
    ),
    "libfabric": (
        "a:1:1 [0] NCCL WARN NET/OFI Request 0x7f completed with error. RC: 5.\n" + traceback(NCCL),
        "infiniband",
        [],
    ),
    "the store went with its rank": (
        raised(1, "torch.distributed.DistNetworkError: failed to recv, got 0 bytes") + raised(0, "KeyError: 1"),
        "rank_exception",
        [0],
    ),
    "another node closed the rendezvous": (
        CALM + traceback("torch.distributed.elastic.rendezvous.api.RendezvousClosedError"),
        "missing_rank",
        [],
    ),
    "rank 0 is still preparing": (raised(3, awaiting_the_id(3)) + agent(1, 3), "missing_rank", [0]),
    "a group of unknown ranks": (raised(9, awaiting_the_id(1)), "timeout", []),
    "all reprint one rank's failed save": (raised(0, NOT_SAVED) + raised(1, NOT_SAVED), "rank_exception", [3]),
    "a handler that waits for the others": (
        raised(2, "KeyError: 1")
        + "[rank2]: During handling of the above exception, another exception occurred:\n"
        + raised(2, "RuntimeError: Timed out waiting 9000ms for recv operation to complete"),
        "rank_exception",
        [2],
    ),
    "a worker loses its rank": (
        in_multiprocessing("queues.py", "BrokenPipeError: [Errno 32] Broken pipe") + agent(-9, 1),
        "rank_killed",
        [1],
    ),
    "no room for a lock": (
        in_multiprocessing("synchronize.py", "OSError: [Errno 28] No space left on device"),
        "shm_too_small",
        [],
    ),
    "a file in /dev/shm": (
        raised(1, "OSError: [Errno 28] No space left on device: '/dev/shm/x'"),
        "shm_too_small",
        [1],
    ),
    "a port's error on several lines": (traceback("RuntimeError: no socket\nname: EADDRINUSE"), "port_in_use", []),
    "byteps on rdma": ("[10:00:00] src/./rdma_van.h:9: Check failed: mr\nAborted (core dumped)\n", "infiniband", []),
    "sizes differ on a socket": (
        "a:1:1 [0] NCCL WARN NET/Socket : peer b message truncated : receiving 64 bytes instead of 32\n"
        + traceback(NCCL),
        "collective_mismatch",
        [],
    ),
    "a timeout, then an impossible size": (timed_out(1) + in_an_object_collective(1, EXABYTE), "timeout", []),
    "the same on another rank": (timed_out(1) + raised(2, OOM.replace("2.00", "131072.00")), "timeout", []),
    "the same on the cpu": (
        timed_out(1)
        + raised(
            2,
            "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 4611686018427387904 bytes",
        ),
        "timeout",
        [],
    ),
    "an impossible size alone": (in_an_object_collective(1, EXABYTE) + agent(1, 1), "collective_mismatch", []),
    "an impossible size of the model's own": (raised(1, EXABYTE) + timed_out(0), "cuda_oom", [1]),
    "an ordinary size on a rank that did not wait": (timed_out(0) + raised(1, OOM), "cuda_oom", [1]),
    "an exit, then a timeout": (root_cause(9, 1) + timed_out(2), "rank_exception", [9]),
    "the root among several exits": (
        "Failures:\n[1]:\n  rank      : 8 (local_rank: 0)\n  exitcode  : 1 (pid: 17)\n"
        + root_cause(9, 3)
        + timed_out(2),
        "rank_exception",
        [9],
    ),
    "a launcher's exit, then a timeout": (CALM + agent(1, 1, 9) + timed_out(2) + agent(-6, 2), "rank_exception", [9]),
    "a task's exit, then the fabric": ("srun: error: b2: task 9: Exited with exit code 3\n" + IB, "rank_exception", []),
    "a timeout, then an exit": (timed_out(2) + root_cause(9, 1), "timeout", []),
    "the summary of a rank that timed out": (root_cause(2, 1) + timed_out(2), "timeout", []),
    "a scale that falls and falls": (overflows(128, 64, 32, 16, 8, 4), "loss_scale_collapse", []),
    "a scale that plunges in mid-run": (CALM + overflows(*(2**n for n in range(16, 7, -1))), "loss_scale_collapse", []),
    "an ecc error behind a cuda error": (
        raised(3, "RuntimeError: CUDA error: uncorrectable ECC error encountered") + raised(0, CLOSED) + agent(1, 3),
        "gpu_hardware",
        [3],
    ),
    "an exception group": (traceback("ExceptionGroup: two (2 sub-exceptions)", "  | "), "rank_exception", []),
}


@pytest.mark.parametrize("name", FAILURES)
def test_the_first_cause_and_its_ranks(verdict_on, name):
    text, kind, ranks = FAILURES[name]
    first = verdict_on(text).findings[0]
    assert (first.kind, list(first.ranks)) == (kind, ranks)
    assert first.summary and first.advice
    for evidence in first.evidence:
        assert (
            evidence.text.strip(".")[-12:]
            in text.replace("\x1b[0m", "").replace("\x1b[35m", "").split("\n")[evidence.line - 1]
        )


JOINED = [
    *(
        "a secondary error comes first",
        "out of memory on two",
        "the launcher names the rank",
        "srun labels",
        "mpirun",
        "sigkill",
    ),
    *("a wrapped cause", "an unreachable address", "the fabric", "the time limit", "a hang until the time limit"),
    *("other sizes", "an exit, then a timeout", "a timeout, then an impossible size", "a scale that falls and falls"),
    *("a node never came", "a nan printed as zero"),
]


@pytest.mark.parametrize("end", [" ", "", "\\n", "collapsed"])
@pytest.mark.parametrize("name", JOINED)
def test_a_log_without_its_line_ends_gets_the_same_verdict(verdict_on, name, end):
    text, kind, ranks = FAILURES[name]
    first = verdict_on(" ".join(text.split()) if end == "collapsed" else text.replace("\n", end)).findings[0]
    assert (first.kind, list(first.ranks)) == (kind, ranks)


def test_an_exit_on_one_node_explains_the_timeouts_in_anothers_log(tmp_path):
    (tmp_path / "a.log").write_text(CALM + timed_out(2) + agent(-6, 2))
    (tmp_path / "b.log").write_text(agent(1, 1, 9))
    first = examine([tmp_path]).findings[0]
    assert (first.kind, first.ranks) == ("rank_exception", (9,))


def test_a_scale_that_finds_its_level_is_no_collapse(verdict_on):
    assert verdict_on(overflows(*(2**n for n in range(32, 12, -1)))).status == "unknown"
    assert verdict_on(overflows(*(2**n for n in range(16, 3, -1))) + steps([2.0] * 9) + FINISHED).status == "healthy"


HARMLESS = {
    "warnings": "libibverbs: Warning: couldn't open config directory\n"
    "a:1:1 [0] misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]\n"
    "a:1:1 [0] NCCL INFO socketPollConnect: connect returned Connection refused, retrying (1/34)\n"
    f"{TAKEN}[W ProcessGroupGloo.cpp:751] Warning: Using the loopback address as fallback.\n",
    "settings": "  loss_scale ........ 0\n  \"min_loss_scale\": 1,\nbest loss: inf\n+ grep 'Killed' x\n",
    "advice": "Tip: if you see CUDA out of memory, or No space left on device, or a loss nan, ask for help\n",
    "an ignored exception": "Exception ignored in: <function close at 0x7f>\n" + traceback("OSError: closed"),
    "a logged traceback": traceback("KeyError: 'x'", "[rank0]:W0101 10:00:00.1 7 torch/_dynamo/convert_frame.py:9] "),
    "an error at exit": "Error in atexit._run_exitfuncs:\n" + traceback("OSError: closed"),
    "a finalizer": traceback("OSError: [Errno 16] Device or resource busy").replace("_call_impl", "_run_finalizers"),
    "a skipped batch": "WARNING: the loss is NaN, so this batch is skipped\n",
    "early overflows": overflows(65536, 32768, 16384),
    "validation": "validation loss at iteration 10 | lm loss value: nan |\n{'eval_loss': nan, 'epoch': 1.0}\n",
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_lines_prove_nothing(verdict_on, name):
    assert verdict_on(CALM + HARMLESS[name]).status == "unknown"
    assert verdict_on(CALM + HARMLESS[name] + FINISHED).status == "healthy"


def test_an_error_that_the_job_went_on_from_is_only_remarked(verdict_on):
    verdict = verdict_on(traceback(OOM) + CALM + FINISHED)
    assert verdict.status == "healthy"
    assert "job.log:7" in verdict.remarks[0]


@pytest.mark.parametrize("form", ["[INFO] [Rank 0] step={step}, skipped=0, lr=[0.1]\n", "[1][{step}/30] Loss {loss}\n"])
def test_other_counters_show_that_a_job_went_on(verdict_on, form):
    verdict = verdict_on(traceback(OOM) + steps([2.0] * 30, form=form))
    assert verdict.status == "unknown"
    assert "after step 30" in verdict.remarks[-1]


def test_the_end_of_a_part_is_not_the_end_of_the_job(verdict_on):
    spawned, exited = "process 7 spawned with command: ['python']\n", "Process 7 exits successfully.\n"
    assert verdict_on(spawned * 2 + CALM + exited).status == "unknown"
    assert verdict_on(spawned * 2 + CALM + exited * 2).status == "healthy"
    assert verdict_on(CALM + "Finished training epoch 1\n").status == "unknown"
    assert verdict_on(CALM + FINISHED + CALM).status == "unknown"
    assert verdict_on("step 9/9 | epoch 1/3 | loss: 2.0\n").status == "unknown"
    assert verdict_on("step 9/9 | epoch 3/3 | loss: 2.0\n").status == "healthy"


NO_LOSS = {"loss": None, "grad_norm": None, "skipped": True}


@pytest.mark.parametrize("separators", [None, (",", ":")])
@pytest.mark.parametrize(
    ("last", "kinds"),
    [
        ([NO_LOSS] * 3, []),
        ([{"loss": None}] * 30, []),
        ([{**NO_LOSS, "trained_tokens": 0}] * 30, []),
        ([{**NO_LOSS, "left_out": True}] * 30, []),
        ([{**NO_LOSS, "left_out": True, "loss_scale": 1.0}] * 30, []),
        ([NO_LOSS] * 30, ["nan_loss"]),
        ([{**NO_LOSS, "loss_scale": 1.0}] * 30, ["loss_scale_collapse"]),
    ],
)
def test_in_metrics_only_lasting_bad_gradients_make_a_null_loss_a_problem(verdict_on, separators, last, kinds):
    rows = enumerate([{"loss": 2.0, "grad_norm": 1.0}] * 30 + last, 1)
    verdict = verdict_on("\n".join(json.dumps({"step": step, **row}, separators=separators) for step, row in rows))
    assert [(each.kind, each.step) for each in verdict.findings] == [(kind, 31) for kind in kinds]


def test_interleaved_tracebacks_keep_their_own_frames(verdict_on):
    ours = traceback("ValueError: bad row", "[rank3]: ").replace("train.py", "data.py")
    pairs = zip(raised(0, CLOSED).splitlines(True), ours.splitlines(True), strict=True)
    (finding,) = verdict_on("".join(a + b for a, b in pairs)).findings
    assert finding.summary == "Raised at data.py:41 in main: ValueError: bad row"


def test_each_attempt_has_its_own_cause(verdict_on):
    text = BANNER + raised(1, OOM) + agent() + BANNER + CALM + TIME_LIMIT + BANNER + CALM + FINISHED
    verdict = verdict_on(text)
    assert [finding.kind for finding in verdict.findings] == ["cuda_oom", "time_limit"]
    assert verdict.remarks == ("the log holds 3 attempts, and the last finished",)


def test_a_log_that_stops_in_the_middle_of_a_step_gets_no_invented_cause(verdict_on):
    waits = "".join(f"INFO:stage{n % 3}: micro-batch {n} waits for its input; no error so far\n" for n in range(200))
    verdict = verdict_on(waits)
    assert (verdict.status, verdict.findings) == ("unknown", ())
    assert verdict.remarks[0].startswith("the log stops with no failure and no sign of an end")


def test_an_earlier_hint_is_added_to_the_error_that_it_explains(verdict_on):
    text = (
        "BytePS launching worker\n"
        "[10:00:00: T core_loops.cc:9] byteps.Parameter.momentum calling NCCL REDUCE (rank=2) elements=1, device=-1\n"
        "[10:00:01: F nccl_manager.cc:9] Check failed: e == cudaSuccess CUDA: invalid argument\n"
        "Aborted (core dumped)\n"
        "Exception in thread Thread-3:\n"
    ) + traceback("subprocess.CalledProcessError: Command 'python train.py' returned non-zero exit status 134.")
    (finding,) = verdict_on(text).findings
    assert (finding.kind, [each.line for each in finding.evidence]) == ("cuda_error", [3, 2])
    assert "a tensor that is on the CPU" in finding.summary


DEEPSPEED_START = "[INFO] [launch.py:9:main] dist_world_size=8\n[INFO] DeepSpeed info: version=0.4.0\n"
DECLINED_TO_SAVE = "[INFO] Did not save the model out/model.bin because gathering the weights is off\n"


def test_attempts_that_were_killed_and_a_last_one_that_saved_no_model(verdict_on):
    killed = DEEPSPEED_START + "Killing subprocess 71\nKilling subprocess 72\n"
    verdict = verdict_on(killed * 2 + DEEPSPEED_START + overflows(65536) + CALM + FINISHED + DECLINED_TO_SAVE)
    assert [finding.kind for finding in verdict.findings] == ["rank_killed", "model_not_saved"]
    assert [each.line for each in verdict.findings[0].evidence] == [3, 7]
    assert verdict.remarks == ("the log holds 3 attempts",)


def test_a_model_that_was_saved_in_another_way_is_no_problem(verdict_on):
    saved = "Model weights saved in out/pytorch_model.bin\n"
    assert verdict_on(DEEPSPEED_START + CALM + FINISHED + saved + DECLINED_TO_SAVE).status == "healthy"


def test_a_noisy_loss_that_climbs_and_never_comes_back_in_a_job_that_finishes(verdict_on):
    rng = random.Random(0)
    trend = [1.6 - step / 200 for step in range(100)] + [1.5, 2.4, 3.9, 5.5] + [7 - step / 200 for step in range(500)]
    (finding,) = verdict_on(
        steps([loss + rng.gauss(0, 0.05) for loss in trend], form=FORMS[1]) + "\n" + FINISHED
    ).findings
    assert finding.kind == "divergence" and 100 <= finding.step <= 103
    assert finding.summary.endswith("yet the job finished.")


def test_attempts_with_no_banner_between_them(verdict_on):
    verdict = verdict_on(CALM + TIME_LIMIT + steps([2.0] * 30, 31) + raised(1, OOM))
    assert [(each.kind, each.step) for each in verdict.findings] == [("time_limit", 30), ("cuda_oom", 60)]


@pytest.mark.parametrize("prefix", ["[rank0]:", "[rank0]: "])
def test_a_prefix_does_not_make_a_caught_error_fatal(verdict_on, prefix):
    assert verdict_on(traceback("KeyError: 'x'", prefix) + CALM + FINISHED).status == "healthy"


def test_a_job_that_finishes_as_its_loss_rises(verdict_on):
    assert verdict_on(steps([2.0] * 40 + [9.0] * 4)).status == "unknown"
    assert verdict_on(steps([2.0] * 40 + [9.0] * 4) + FINISHED).findings[0].step == 41


def test_a_file_for_each_rank_is_one_job(tmp_path):
    for rank, exception in enumerate([CLOSED, CLOSED, OOM]):
        (tmp_path / f"rank_{rank}.log").write_text(CALM + traceback(exception))
    (tmp_path / "train.py").write_text(TIME_LIMIT)
    (finding,) = examine([tmp_path]).findings
    assert (finding.kind, finding.ranks, finding.step) == ("cuda_oom", (2,), 30)


FORMS = [
    "step {step}/900 | loss: {loss} | lr: 1e-4\n",
    "\r1|{step}|Loss: {loss}:  9%|#  | {step}/900 [02:13<14:58, 1.27s/it]",
    " iteration {step:8}/     900 | lm loss: {loss} | loss scale: 1.0 | number of skipped iterations:   0 |\n",
    "\r  5%|#  | {step}/900 [00:01<00:09, 1it/s]\r{{'loss': '{loss}', 'grad_norm': '1.0', 'epoch': '0.1'}}\n",
    "[rank0]:[titan] 2025-01-01 - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: {loss}  \x1b[39mtps: 9\n",
    "iter {step}: loss {loss}, time 12.5ms\n",
    '{{"step": {step}, "epoch": 1, "loss": {loss}, "grad_norm": 1.0, "skipped": false}}\n',
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("after", "kind"), [(7.0, "divergence"), ("nan", "nan_loss")])
def test_a_loss_that_goes_bad(verdict_on, form, after, kind):
    (finding,) = verdict_on(steps([2.0] * 40 + [after] * 40, form=form) + "\n" + FINISHED).findings
    assert (finding.kind, finding.step) == (kind, 41)


@pytest.mark.parametrize("form", FORMS[:3])
def test_a_loss_that_goes_bad_in_a_log_without_line_ends(verdict_on, form):
    (finding,) = verdict_on(" ".join((steps([2.0] * 40 + [7.0] * 40, form=form) + "\n" + FINISHED).split())).findings
    assert (finding.kind, finding.step) == ("divergence", 41)


@pytest.mark.parametrize("between", [[7.0] * 30, ["nan"] * 3, [9.0]])
def test_a_loss_that_recovers(verdict_on, between):
    assert verdict_on(steps([2.0] * 40 + between + [2.0] * 40) + FINISHED).status == "healthy"


def test_a_nan_that_is_printed_as_zero(verdict_on):
    hidden = "{'loss': 0.0, 'grad_norm': nan, 'learning_rate': 1e-05, 'epoch': 0.5}\n"
    assert verdict_on(CALM + hidden * 3 + FINISHED).findings[0].kind == "nan_loss"


def test_a_rise_across_an_epoch_whose_steps_start_again(verdict_on):
    assert verdict_on(CALM + steps([7.0] * 30)).findings[0].kind == "divergence"


def test_sampling_misses_neither_a_nan_nor_a_failure(verdict_on, monkeypatch):
    monkeypatch.setattr(prefilter, "IN_FULL", 100)
    verdict = verdict_on(steps([2.0] * 20000 + ["nan"] * 20000) + TIME_LIMIT)
    assert [(each.kind, each.step) for each in verdict.findings] == [("nan_loss", 20001), ("time_limit", 40000)]
    assert "sampled" in verdict.remarks[0]


@pytest.mark.parametrize("seed", range(20))
def test_chatter_and_the_edges_of_blocks_change_no_verdict(verdict_on, monkeypatch, seed):
    rng = random.Random(seed)
    text, kind, ranks = FAILURES[rng.choice(sorted(FAILURES))]
    monkeypatch.setattr("phalanx.diagnose.doctor.inputs.BLOCK", rng.randrange(40, 400))
    chatter = [f"a:1:2 [0] NCCL INFO Channel {rng.getrandbits(40):x}\n" for _ in range(rng.randrange(200))]
    first = verdict_on("".join(chatter) + text.replace("\n", rng.choice(["\n", "\r\n"]))).findings[0]
    assert (first.kind, list(first.ranks)) == (kind, ranks)


@pytest.mark.parametrize("end", ["\r\n", "\r\r\n", "\n\n"])
def test_a_block_may_end_anywhere_in_a_line_end(verdict_on, monkeypatch, end):
    text = FAILURES["source that names an error"][0].replace("\n", end)
    whole = verdict_on(text)
    assert whole.findings[0].kind == "rank_exception"
    for size in range(8, 120):
        monkeypatch.setattr("phalanx.diagnose.doctor.inputs.BLOCK", size)
        assert verdict_on(text) == whole


@pytest.mark.parametrize("seed", range(40))
def test_any_splice_of_logs_gets_a_verdict(verdict_on, seed):
    rng = random.Random(seed)
    texts = [text for text, _, _ in FAILURES.values()] + [steps([2, "nan", "1e999", "9" * 5000], form=f) for f in FORMS]
    cuts = [(text := rng.choice(texts))[rng.randrange(len(text)) :][: rng.randrange(600)] for _ in range(30)]
    verdict = verdict_on("start\n" + "".join(cuts))
    assert (verdict.status == "problem") == bool(verdict.findings)
    assert all(finding.kind in ADVICE and finding.evidence for finding in verdict.findings)


def test_every_kind_but_those_of_dumps_and_series_has_a_signature():
    assert ADVICE.keys() - {signature.kind for signature in table()} == {"p2p_stall", "divergence"}
    assert all(signature.source for signature in table())


def test_an_exception_is_classified_only_by_a_cause():
    assert classify(OOM).kind == "cuda_oom"
    assert classify(CLOSED) is None
    assert classify("ValueError: the run is out of memory slots") is None
