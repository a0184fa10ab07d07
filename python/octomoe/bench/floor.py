"""The hardware's limit for a call: the longer of reading its bytes and doing its arithmetic."""

import functools
from collections.abc import Sequence

import torch

from octomoe import _native
from octomoe.bench.data import Inputs
from octomoe.bench.shapes import Shape
from octomoe.bench.timing import microseconds_per_call
from octomoe.experts import PRECISIONS
from octomoe.weight import FORMATS

#: The read probe walks through at least this much memory, which is far more than any cache.
_POOL_BYTES = 2 << 30


def touched_bytes(shape: Shape, inputs: Inputs) -> int:
    """The weights of the experts in use, the input and the output."""
    experts = int((inputs.ids.unique() < shape.local_experts).sum())
    return experts * shape.expert_bytes + 2 * inputs.x.nbytes


def operations(shape: Shape, inputs: Inputs) -> int:
    return 2 * shape.expert_weights * int((inputs.ids < shape.local_experts).sum())


class Floor:
    """Measures both limits of one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.empty(0, dtype=torch.uint8, device=device)
        self._rates: dict[tuple[str, str] | bool, float] = {}

    def arithmetic_us(self, shape: Shape, precision: str, count: float) -> float:
        """The time for that many operations, with activations of the plan's `precision`."""
        on_cpu, eight_bit = self._device.type == "cpu", precision == "a8"
        key = (shape.format, precision) if on_cpu else eight_bit
        if key not in self._rates:
            self._rates[key] = (
                self._cpu_rate(shape.format, precision) if on_cpu else self._gpu_rate(eight_bit)
            )
        return count / self._rates[key]

    def read_us(self, sizes: Sequence[int]) -> float:
        """The time for each of a series of plain reads, launched as the layer's calls are."""
        sizes = [-(-size // 256) * 256 for size in sizes]
        pool_bytes = max(_POOL_BYTES, 2 * max(sizes))
        if self._pool.numel() < pool_bytes:
            # No two words are alike. Random ones would take a CPU seconds to draw.
            words = torch.arange(pool_bytes // 8, device=self._device)
            self._pool = words.mul_(0x61C8864680B583EB).view(torch.uint8)

        calls, start = [], 0
        for size in sizes:
            start = start if start + size <= self._pool.numel() else 0
            calls.append(functools.partial(_native.read_probe, self._pool[start : start + size]))
            start += size
        return microseconds_per_call(calls, self._device)

    def _cpu_rate(self, format: str, precision: str) -> float:
        """Multiply-adds in registers, with the instructions of such a layer's kernel."""
        probe = functools.partial(
            _native.cpu_arithmetic_probe, FORMATS.index(format), PRECISIONS.index(precision)
        )
        return probe() / microseconds_per_call([probe], self._device)

    def _gpu_rate(self, eight_bit: bool) -> float:
        """A burst of cuBLAS's dense FP8 or BF16 product."""
        size = 8192
        # Ampere has no FP8, and its kernels here multiply in BF16 at best.
        eight_bit &= torch.cuda.get_device_capability(self._device) >= (8, 9)
        dtype = torch.float8_e4m3fn if eight_bit else torch.bfloat16
        a, b = torch.randn(2, size, size, device=self._device).to(dtype)
        one = torch.ones((), device=self._device)

        def product() -> object:
            if not eight_bit:
                return a @ b.t()
            return torch._scaled_mm(
                a, b.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True
            )

        # The first bursts may find the clocks still rising.
        return 2 * size**3 / min(microseconds_per_call([product], self._device) for _ in range(4))
