"""The devices that a plan is for. Rates are per second, and sizes are bytes. Nothing here imports torch."""

import re
from dataclasses import dataclass

from pydantic import ByteSize, TypeAdapter, ValidationError

from phalanx.errors import ConfigError

_RESERVE = 0.05  # of a device's memory: CUDA's context, NCCL's buffers and the allocator's gaps
DEVICES_PER_NODE = 8
_HOST_MEMORY = 2  # times that of the node's GPUs, where nobody has said


@dataclass(frozen=True)
class DeviceSpec:
    """What a device sustains, which is less than its data sheet says."""

    name: str
    memory: int | None
    half: float  # FLOP/s of matmuls in bf16 or fp16
    single: float  # and in fp32
    bandwidth: float  # of its memory
    link: float  # to a device of the same node, one way
    network: float  # its share of the node's network, one way
    to_host: float = 12e9
    has_bf16: bool = True
    call: float = 15e-6  # the CPU's time to issue one operation
    latency: float = 20e-6  # of a collective, for each doubling of its ranks
    overlap: float = 0.8  # how much of a transfer hides behind compute

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"


def _gpu(
    name: str, memory: int, half: float, single: float, bandwidth: int, link: int, network: int, bf16: bool = True
) -> DeviceSpec:
    """Builds a preset from a data sheet: GB, dense TFLOP/s, GB/s, and Gbit/s for the network."""
    flops, moves = 0.65e12, 0.75e9
    rates = half * flops, single * flops, bandwidth * moves, link * moves, network / 8 * moves
    return DeviceSpec(name, memory * 10**9, *rates, has_bf16=bf16)


GPUS = (
    _gpu("a100-80", 80, 312, 19.5, 2039, 300, 200),
    _gpu("a100-40", 40, 312, 19.5, 1555, 300, 200),
    _gpu("h100", 80, 989, 67, 3350, 450, 400),
    _gpu("h200", 141, 989, 67, 4800, 450, 400),
    _gpu("b200", 180, 2250, 75, 7700, 900, 400),
    _gpu("v100-32", 32, 125, 15.7, 900, 150, 100, bf16=False),
    _gpu("v100-16", 16, 125, 15.7, 900, 150, 100, bf16=False),
    _gpu("t4", 16, 65, 8.1, 320, 8, 12, bf16=False),
    _gpu("l4", 24, 121, 30.3, 300, 16, 25),
    _gpu("l40s", 48, 362, 91.6, 864, 16, 50),
    _gpu("a10", 24, 125, 31.2, 600, 16, 25),
    _gpu("a40", 48, 150, 37.4, 696, 16, 25),
    _gpu("a6000", 48, 155, 38.7, 768, 16, 25),
    _gpu("rtx3090", 24, 71, 35.6, 936, 8, 10),
    _gpu("rtx4090", 24, 165, 82.6, 1008, 8, 10),
    _gpu("rtx5090", 32, 209, 105, 1792, 16, 10),
)
HOST_BANDWIDTH = 100e9  # of a node's memory, for all its ranks
DISK_BANDWIDTH = 2e9  # of a node's SSD, for all its ranks


def cpu(cores: int = 1, *, has_bf16: bool = True) -> DeviceSpec:
    """Describes a rank on cores of a recent x86 server. Its transfers take the cores that compute."""
    single = 80e9 * cores
    return DeviceSpec(
        "cpu", None, 2 * single, single, 15e9 * cores**0.5, 5e9, 0.5e9, has_bf16=has_bf16, call=10e-6, overlap=0
    )


def find_gpu(name: str) -> DeviceSpec | None:
    """Finds a preset by its name or the maker's: A100, a100-40gb, NVIDIA GeForce RTX 4090."""
    words = re.findall(r"(?:(?<![a-z])[a-z])?\d+", name.lower())
    found = [gpu for gpu in GPUS if gpu.name.partition("-")[0].removeprefix("rtx").removesuffix("s") in words]
    return next((gpu for gpu in found if gpu.name.partition("-")[2] in words), found[0] if found else None)


@dataclass(frozen=True)
class Cluster:
    device: DeviceSpec
    ranks: int
    memory: int  # of each
    per_node: int
    host_memory: int | None  # None for CPU ranks, whose own memory it is

    @property
    def usable(self) -> int:
        return int(self.memory * (1 - _RESERVE))

    def memory_for(self, size: int) -> int:
        """Returns the device memory of which `size` bytes are usable."""
        return int(size / (1 - _RESERVE)) + 1

    def holds(self, on_device: int, on_host: int) -> bool:
        """Whether every rank can have that much."""
        return on_device <= self.usable and on_host * self.per_node <= (self.host_memory or 0)

    def rate(self, ranks: int, stride: int) -> float:
        """Returns the bandwidth among `ranks` that lie `stride` apart. Those on one node pool their network shares."""
        device = self.device
        if self.ranks <= self.per_node or self.per_node % (ranks * stride) == 0:
            return device.link
        return min(device.link, device.network * max(self.per_node // stride, 1))


def describe_cluster(
    ranks: int, gpu: str | None, memory: str | None, per_node: int | None, host_memory: str | None
) -> Cluster:
    """Builds a cluster from the flags of `phalanx plan`."""
    size = None if memory is None else parse_size(memory, "--memory")
    if gpu is None:
        device, given = GPUS[0], size
    elif (found := cpu() if gpu.lower() == "cpu" else find_gpu(gpu)) is None:
        raise ConfigError(f"--gpu: there is no preset {gpu!r}; they are {', '.join(c.name for c in GPUS)} and cpu")
    else:
        device, given = found, size or found.memory
    if given is None:
        raise ConfigError("give each device's memory, as in --memory 80GB, or a GPU, as in --gpu h100")
    if host_memory and not device.is_gpu:
        raise ConfigError("--host-memory: CPU ranks have no other memory than --memory; remove it")
    per_node = min(per_node or (DEVICES_PER_NODE if device.is_gpu else ranks), ranks)
    host = parse_size(host_memory, "--host-memory") if host_memory else _HOST_MEMORY * per_node * given
    return Cluster(device, ranks, given, per_node, host if device.is_gpu else None)


def parse_size(text: str, flag: str) -> int:
    """Parses a size. 80GB is decimal; 80GiB and 80Gi are binary, and so is 80G, as for Slurm and Docker."""
    spelled = re.sub(r"(?i)(?<=[\d\s])([kmgt])i?$", r"\1iB", text.strip())
    try:
        size = int(TypeAdapter(ByteSize).validate_python(spelled)) if re.fullmatch(r"[\d.]+\s*\w*", spelled) else 0
    except ValidationError:
        size = 0
    if size < 1000:
        raise ConfigError(f"{flag}: {text!r} is not a size of memory; write one with its unit, as in 80GB or 512MiB")
    return size


def in_units(size: float) -> str:
    for unit, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if size >= unit:
            return f"{size / unit:.{0 if size >= 100 * unit else 1}f} {name}"
    return f"{size:.0f} B"


def rounded_up(size: int) -> str:
    """Formats a size, rounded up, so that advice still holds when it is typed back."""
    grain = 10 ** max(len(str(size)) - 2, 0)
    return in_units(-(-size // grain) * grain)
