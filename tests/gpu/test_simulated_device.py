"""The simulated device itself: what it reports, what it counts, and where it must act like a GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpu.test_cuda_streams import waits_for_the_gpu
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from simulated_cuda.reports import collecting_reports

pytestmark = [pytest.mark.gpu_core, pytest.mark.simulated_gpu]


def ones(size=4, device="cuda"):
    return torch.ones(size, device=device)


def read_after_write(side, is_ordered):
    tensor = ones()
    if is_ordered:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.sum()
    side.synchronize()


def write_after_read(side, is_ordered):
    tensor = ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor[2:].sum()
    if is_ordered:
        torch.cuda.current_stream().wait_stream(side)
    tensor[:3].zero_()
    side.synchronize()


def free_in_use(side, is_ordered):
    tensor = ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.sum()
    if is_ordered:
        tensor.record_stream(side)


def write_to_reused_memory(side, is_ordered):
    ones().sum()
    tensor = torch.empty(4, device="cuda")
    if is_ordered:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.zero_()
    side.synchronize()


def reuse_an_uploads_source(side, is_ordered):
    source = ones(device="cpu").pin_memory()
    source.to("cuda", non_blocking=True)
    if is_ordered:
        torch.cuda.synchronize()
    source.zero_()
    torch.cuda.synchronize()


def upload_a_download(side, is_ordered):
    staged = ones().to("cpu", non_blocking=True)
    if is_ordered:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert staged.to("cuda", non_blocking=True).isnan().any() != is_ordered
    torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        (read_after_write, "aten::sum reads on stream"),
        (write_after_read, "writes on the default stream what aten::sum reads"),
        (free_in_use, "unordered free"),
        (write_to_reused_memory, "the memory's previous owner"),
        (reuse_an_uploads_source, "the host changed the source of an upload"),
        (upload_a_download, "share host memory"),
    ],
)
def test_unordered_work_is_reported_with_its_line_and_ordered_work_is_not(program, fault):
    with collecting_reports() as reports:
        program(torch.cuda.Stream(), is_ordered=True)
        assert reports.take() == []
        program(torch.cuda.Stream(), is_ordered=False)
        first, *_ = reports.take()
    assert fault in first and __file__ in first


def test_a_download_holds_nan_until_the_host_has_waited():
    target = ones().to("cpu", non_blocking=True)
    done = torch.cuda.current_stream().record_event()
    assert target.is_pinned() and target.isnan().all()
    done.synchronize()
    assert target.eq(1).all()


WAITING = {
    "item": lambda x: x[0].item(),
    "if": lambda x: bool(x[0] > 0),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "a mask": lambda x: x[x > 0],
    "a list of indices": lambda x: x[[0, 1]],
    "assigning by a mask": lambda x: x.__setitem__(x > 0, x.clone()),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "a blocking upload": lambda x: torch.tensor([1], device="cuda"),
    "a download to pageable memory": lambda x: torch.empty(4).copy_(x, non_blocking=True),
    "an event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
    "a stream": lambda x: torch.cuda.current_stream().synchronize(),
    "the device": lambda x: torch.cuda.synchronize(),
}
NOT_WAITING = {
    "arithmetic": lambda x: (x * torch.tensor(2)).sum(),
    "indices": lambda x: x[x.long()],
    "filling by a mask": lambda x: x.__setitem__(x > 0, 0),
    "repeat_interleave with a size": lambda x: x.repeat_interleave(x.long(), output_size=4),
    "copies of pinned memory": lambda x: x.to("cpu", non_blocking=True).to("cuda", non_blocking=True),
    "a query": lambda x: torch.cuda.current_stream().record_event().query(),
}


def test_each_wait_of_the_host_is_counted_once():
    counts = {}
    for name, call in (WAITING | NOT_WAITING).items():
        tensor = ones()
        with waits_for_the_gpu() as waits:
            call(tensor)
        counts[name] = len(waits)
    assert counts == dict.fromkeys(WAITING, 1) | dict.fromkeys(NOT_WAITING, 0)


def test_each_gpu_has_its_own_memory_and_their_tensors_do_not_mix():
    before = [torch.cuda.memory_allocated(index) for index in (0, 1)]
    torch.cuda.reset_peak_memory_stats(1)
    with torch.cuda.device(1):
        kept = ones(1000) * 2
    assert (kept.device.index, torch.cuda.current_device()) == (1, 0)
    assert [torch.cuda.memory_allocated(index) for index in (0, 1)] == [before[0], before[1] + 4096]
    assert torch.cuda.max_memory_allocated(1) == before[1] + 2 * 4096
    for other in ("cuda:0", "cpu"):
        with pytest.raises(RuntimeError, match="same device"):
            kept + ones(1000, other)
    assert kept.to("cuda:0").sum() == 2000
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        ones(device=f"cuda:{torch.cuda.device_count()}")
    with pytest.raises(torch.OutOfMemoryError):
        ones(1 << 40)


def test_pinned_memory_is_freed_when_its_copies_have_ended():
    from simulated_cuda.extension import device

    torch.cuda.synchronize()
    before = device.pinned_bytes()
    ones(1024, "cpu").pin_memory().to("cuda", non_blocking=True)
    assert device.pinned_bytes() == before + 4096
    torch.cuda.synchronize()
    assert device.pinned_bytes() == before


def test_each_gpu_has_its_own_random_numbers():
    torch.manual_seed(1)
    on_cpu = torch.get_rng_state()
    first, second = (functional.dropout(ones(100)) for _ in range(2))
    assert not torch.equal(first, second) and set(first.tolist()) == {0, 2}
    assert torch.equal(functional.dropout(ones(100, "cuda:1")).cpu(), first.cpu())
    assert torch.equal(torch.get_rng_state(), on_cpu)
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        torch.randn(1, device="cuda", generator=torch.Generator())


def test_recomputation_draws_the_same_dropout():
    tensor = ones(100).requires_grad_()
    dropped = checkpoint(lambda x: functional.dropout(x).square(), tensor, use_reentrant=False)
    dropped.sum().backward()
    assert torch.equal(tensor.grad, 2 * dropped)


def test_causal_attention_needs_no_square_of_scores():
    query = torch.randn(1, 2, 2048, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    functional.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 10 * query.nbytes


RACE = """
import torch
tensor = torch.ones(1, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    tensor.sum()
"""
TESTS_WITH_A_RACE = f"""
import subprocess, sys

def test_racing():
    subprocess.run([sys.executable, "-c", {RACE!r}], check=True)

def test_after_it():
    subprocess.run([sys.executable, "-c", ""], check=True)
"""


def run(*command, **options):
    return subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=120, **options)


def test_a_report_fails_the_command(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))  # The runner alone must install the device.
    done = run("-m", "simulated_cuda", sys.executable, "-c", RACE)
    assert done.returncode == 1 and "unordered access: aten::sum reads" in done.stderr, done.stderr


def test_a_report_from_a_subprocess_fails_its_test_and_no_other(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    tests = Path(__file__).parents[1]
    shutil.copy(tests / "conftest.py", tmp_path)
    (tmp_path / "test_race.py").write_text(TESTS_WITH_A_RACE)
    said = run("-m", "pytest", "-q", "-o", f"pythonpath={tests}", cwd=tmp_path).stdout
    assert "FAILED test_race.py::test_racing" in said and "1 failed, 1 passed" in said, said


FUSED_STEPS = """
import sys, warnings
from phalanx.errors import PhalanxWarning
from support.models import CASES
from support.parity import adamw, check_parity

warnings.simplefilter("error", PhalanxWarning)  # A kernel that fails gives way to torch's with a warning.
check_parity(CASES["llama"], [{"transport": "torch", "unit": None}], rows=(2, 2), make_optimizer=adamw, device="cuda")
print(sys.modules["phalanx.optim.cuda_kernel"].__file__, sys.modules["phalanx.model.fusion.cuda_kernels"].__file__)
"""


def test_the_real_triton_kernels_run_in_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    done = run("-c", FUSED_STEPS)
    assert done.returncode == 0 and "cuda_kernels.py" in done.stdout, done.stderr
