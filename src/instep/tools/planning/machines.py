"""How fast a device computes, reads its memory and talks to the others, and the published figures of accelerators."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from instep.base.errors import InputError

# What the replicas do with weights and gradients, and what the devices of one replica do with activations.
SUM, SCATTER, GATHER, TENSOR_SUM = COLLECTIVES = ("sum", "scatter", "gather", "tensor sum")
# The kinds of work that a kernel does beside moving its bytes. Products count FLOPs, and the others elements.
SINGLE, HALF, ARITHMETIC, FUNCTION, REDUCTION, RANDOM = WORK = (
    *("float32 product", "16-bit product"),
    *("arithmetic", "function", "reduction", "random"),
)


class Link(NamedTuple):
    """One device's place in a ring."""

    bandwidth: float  # bytes a second, in one direction
    latency: float  # seconds for each hop


@dataclass(frozen=True)
class Machine:
    """Rates that a step reaches on one device, while all the devices work."""

    name: str
    platform: str
    peak_flops: Mapping[str, float]  # for SINGLE and HALF
    seconds: Mapping[str, float]  # for one unit of each kind of WORK
    byte_seconds: float  # to read or write one
    operand_seconds: float  # the same in a product, which on a CPU first copies its operands into blocks
    kernel_seconds: float  # to start one
    near: Mapping[str, Link]  # for each of COLLECTIVES, within a host
    far: Mapping[str, Link]  # and between hosts, where all of a host's devices take part
    devices_per_host: int
    scratch_seconds: float = 0.0  # to fault in a byte of the memory that a step allocates
    widest_head: int = 0  # that attention's fused kernel takes
    sums_in_shared_memory: bool = False  # where each replica keeps one more copy of its parts

    def collective_seconds(self, kind: str, size: float, count: float, members: int, stride: int) -> float:
        """For `count` collectives on `size` bytes in all, among `members` devices that lie `stride` apart."""
        bandwidth, latency = self.near[kind]
        if members * stride > self.devices_per_host:
            share = 1 / min(stride, self.devices_per_host)  # of a host's network cards, which other rings use too
            leaving = min(stride / self.devices_per_host, 1)  # of the hops
            bandwidth = min(bandwidth, self.far[kind].bandwidth * share)
            latency += leaving * max(self.far[kind].latency - latency, 0)
        return sent(kind, size, members) / bandwidth + count * hops(kind, members) * latency


def sent(kind: str, size: float, members: int) -> float:
    """The bytes that a device sends in a ring collective on a whole array of `size` bytes."""
    return size * hops(kind, members) / members


def hops(kind: str, members: int) -> int:
    """A sum goes round the ring twice."""
    return (members - 1) * (2 if kind in (SUM, TENSOR_SUM) else 1)


class Accelerator(NamedTuple):
    """A maker's figures for one device. Products are dense, and float32 runs as JAX has it: in TF32 or bfloat16."""

    kind: str  # a pattern for JAX's `device_kind`
    half_tflops: float
    single_tflops: float
    gib: float
    memory_gbs: float
    link_gbs: float  # in one direction. For a TPU, along one axis of the torus.
    devices_per_host: int  # for a TPU, those of a pod
    network: str
    widest_head: int


ACCELERATORS = {
    "a100-40gb": Accelerator("A100.*40GB", 312, 156, 40, 1555, 300, 8, "200gbit", 128),
    "a100": Accelerator("A100", 312, 156, 80, 2039, 300, 8, "200gbit", 128),
    "h100-pcie": Accelerator("H100.*PCIe", 756, 378, 80, 2000, 64, 8, "100gbit", 256),
    "h100": Accelerator("H100", 989, 495, 80, 3350, 450, 8, "400gbit", 256),
    "h200": Accelerator("H200", 989, 495, 140, 4800, 450, 8, "400gbit", 256),
    "b200": Accelerator("B200", 2250, 1125, 179, 7700, 900, 8, "400gbit", 256),
    "l40s": Accelerator("L40S", 362, 181, 45, 864, 32, 8, "ethernet", 128),
    "l4": Accelerator(r"L4\b", 121, 60, 22.5, 300, 32, 8, "ethernet", 128),
    "tpu-v4": Accelerator("TPU v4$", 275, 275, 32, 1200, 90, 4096, "50gbit", 0),
    "tpu-v5e": Accelerator("TPU v5(e| lite)", 197, 197, 16, 819, 100, 256, "25gbit", 0),
    "tpu-v5p": Accelerator("TPU v5p?$", 459, 459, 95, 2765, 200, 8960, "50gbit", 0),
    "tpu-v6e": Accelerator("TPU v6(e| lite)", 918, 918, 32, 1640, 200, 256, "25gbit", 0),
}
_ALIASES = {"a100-80gb": "a100", "a100-80": "a100", "a100-40": "a100-40gb", "h100-sxm": "h100", "h100-80gb": "h100"}
# Gigabytes a second for each device, in one direction, and whether that is between hosts.
LINKS = {"nvlink": (None, False), "pcie": (32, False), "infiniband": (50, True), "ethernet": (100 / 8 / 8, True)}
# The shares of a published figure that real kernels are taken to reach.
_OF_PRODUCTS, _OF_MEMORY, _OF_LINKS = 0.7, 0.8, 0.8
_KERNEL_SECONDS, _NEAR_SECONDS, _FAR_SECONDS = 4e-6, 1e-6, 5e-6
_GPU_SHARE, _TPU_SHARE = 0.75, 0.9  # of the memory. By default JAX takes three quarters of a GPU's.


def accelerator_named(name: Any) -> str:
    """Its key in ACCELERATORS."""
    key = re.sub(r"[\s_]+", "-", str(name).strip().lower()).removeprefix("nvidia-")
    key = _ALIASES.get(key, f"tpu-{key}" if f"tpu-{key}" in ACCELERATORS else key)
    if key not in ACCELERATORS:
        raise InputError(
            f"accelerator is {name!r}. Use local, to measure this job, or one of: {', '.join(ACCELERATORS)}."
        )
    return key


def accelerator_of(device_kind: str) -> Accelerator | None:
    """The published figures of one of JAX's devices, if they are known."""
    return next((own for own in ACCELERATORS.values() if re.search(own.kind, device_kind)), None)


def usable_memory(name: str) -> int:
    """The bytes that a step can count on."""
    return int(ACCELERATORS[name].gib * 2**30 * (_TPU_SHARE if name.startswith("tpu") else _GPU_SHARE))


def published(name: str, link: str | None, devices_per_host: int | None) -> Machine:
    """`link` names that within a host, or that between hosts, or both with a comma between them."""
    own = ACCELERATORS[name]
    speeds = {False: own.link_gbs}
    for part in (own.network, *(() if link is None else str(link).lower().split(","))):
        speed, is_far = _link(part.strip())
        if speed is None and own.link_gbs < 300:
            raise InputError(f"{name} has no NVLink. Leave link out, or name another accelerator.")
        speeds[is_far] = speed or own.link_gbs
    per_host = devices_per_host or own.devices_per_host
    peak = {SINGLE: own.single_tflops * 1e12, HALF: own.half_tflops * 1e12}
    byte = 1 / (_OF_MEMORY * own.memory_gbs * 1e9)
    return Machine(
        name,
        "tpu" if name.startswith("tpu") else "gpu",
        peak,
        dict.fromkeys(WORK, 0.0) | {kind: 1 / (_OF_PRODUCTS * flops) for kind, flops in peak.items()},
        byte,
        byte / 2,  # It computes while it reads.
        _KERNEL_SECONDS,
        dict.fromkeys(COLLECTIVES, Link(_OF_LINKS * speeds[False] * 1e9, _NEAR_SECONDS)),
        dict.fromkeys(COLLECTIVES, Link(_OF_LINKS * speeds[True] * 1e9 * per_host, _FAR_SECONDS)),
        per_host,
        widest_head=own.widest_head,
    )


def network_gigabits(machine: Machine) -> float:
    """The published speed of each device's share of the network."""
    return round(machine.far[SUM].bandwidth / machine.devices_per_host / _OF_LINKS * 8e-9, 1)


def _link(text: str) -> tuple[float | None, bool]:
    if text in LINKS:
        return LINKS[text]
    found = re.fullmatch(r"(\d+\.?\d*)\s*(gbit(?:/s)?|gbps)", text)
    if not found or not float(found[1]):
        raise InputError(
            f"link has {text!r}. Use nvlink or pcie within a host, and infiniband, ethernet or each device's share of "
            'the network, such as 200gbit, between hosts. Give both as in "pcie,ethernet".'
        )
    return float(found[1]) / 8, True
