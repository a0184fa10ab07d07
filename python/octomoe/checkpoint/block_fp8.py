"""Writing routed experts in block FP8, as transformers' own `fp8` method has them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from octomoe.checkpoint.blocks import Block, Matrix, find_blocks
from octomoe.checkpoint.compressed import projection
from octomoe.checkpoint.config import family_name
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.schemes.floats import FLOATS
from octomoe.checkpoint.schemes.parts import described
from octomoe.checkpoint.storage import Storage
from octomoe.weight import quantize

BLOCK = (128, 128)

# When transformers expands FP8 to BF16, it scales each expert's own tensors, but not a stack. So
# stacks are split, except for the families that it loads only as stacks.
ONLY_STACKS = (
    "diffusion_gemma",
    "gemma4",
    "granitemoe",
    "granitemoe_swa",
    "granitemoehybrid",
    "granitemoeshared",
    "hy_v4",
    "hy_v4_vl",
    "lara_mini",
    "mistral4",
    "qwen3_vl_moe",
)
_NO_FP8 = ("jetmoe", "muse_spark")
_ELSE = "Choose another format."


class BlockFp8:
    def __init__(self, files: Files, device: torch.device) -> None:
        self._files, self._device, self._family = files, device, family_name(files)
        if self._family in _NO_FP8:
            raise ValueError(
                f"{files.name} has {self._family}'s experts, which transformers cannot load as "
                f"block FP8. {_ELSE}"
            )
        self.count = 0

    def plan(self) -> set[str]:
        self._experts = _expert_tensors(self._files)
        return set(self._experts)

    def replacements(self, name: str) -> Iterator[tuple[str, Tensor]]:
        matrix = self._experts[name]
        for key, codes, scales in _quantized(self._files, name, matrix, self._family, self._device):
            self.count += 1
            yield key, codes
            yield f"{key}_scale_inv", scales

    def finish(self) -> None:
        """Each tensor was read as it was replaced."""

    def description(self, kept: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        """Engines take every linear layer and every set of experts for FP8, unless it is listed."""
        holders = {name.partition(".experts.")[0] for name in self._experts}
        listed = {"lm_head"}  # Which is in no file when it is tied.
        for name, shape in kept.items():
            block, experts, _ = name.partition(".experts.")
            if experts and block not in holders:
                listed.add(f"{block}.experts")
            if len(shape) == 2:
                listed.add(name.removesuffix(".weight"))
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": BLOCK,
            "modules_to_not_convert": sorted(listed),
        }

    def caveat(self, output: Path) -> str | None:
        if self._family not in ONLY_STACKS:
            return None
        return (
            f"transformers loads {output} rightly only on a GPU with FP8. Elsewhere it drops the "
            f"scales of {self._family}'s stacked experts, so there load it with "
            "octomoe.integrations.transformers.from_pretrained."
        )


def _expert_tensors(files: Files) -> dict[str, Matrix]:
    """Those of the language model's routed experts, by name."""
    found = {}
    for block in find_blocks(Storage(files)):
        _refuse_block(files, block)
        count = block.config.experts
        for matrix in block.routed():
            shape = (count,) * matrix.stacked + (matrix.rows, matrix.cols)
            names = [f"{matrix.name.format(expert)}.weight" for expert in range(count)]
            for name in [files.first_of(names[0]) or matrix.name] if matrix.stacked else names:
                if (own := files.shape(name)) != shape:
                    raise ValueError(
                        f"{files.name}, {name}: it has shape {list(own)}, but the configuration "
                        f"needs {list(shape)}."
                    )
                found[name] = matrix
    return found


def _refuse_block(files: Files, block: Block) -> None:
    config = block.config
    if config.biased or config.transposed or block.routed()[0].transposed:
        raise ValueError(
            f"{files.name} has transposed or biased experts, which transformers cannot load as "
            f"block FP8. {_ELSE}"
        )
    if config.expert_hidden % BLOCK[0] or config.intermediate % BLOCK[0]:
        raise ValueError(
            f"{files.name} has experts of {config.expert_hidden} x {config.intermediate}, but "
            f"transformers needs multiples of {BLOCK[0]} for block FP8. {_ELSE}"
        )


def _quantized(
    files: Files, name: str, matrix: Matrix, family: str, device: torch.device
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The name, codes and scales of each tensor that replaces this one."""

    def fp8(values: Tensor) -> tuple[Tensor, Tensor]:
        with files.blamed_for(name):
            return _to_fp8(values, device)

    if not matrix.stacked:
        yield name, *fp8(files.tensor(name))
        return
    shape, parts = files.shape(name), matrix.holds.split("_")
    experts = name.removesuffix(".weight").rpartition(".")[0]
    if family in ONLY_STACKS or not experts.endswith(".experts"):
        codes = torch.empty(shape, dtype=torch.float8_e4m3fn, device="cpu")
        grid = (shape[0], shape[1] // BLOCK[0], shape[2] // BLOCK[1])
        scales = torch.empty(grid, dtype=torch.float32, device="cpu")
        for expert in range(shape[0]):
            codes[expert], scales[expert] = fp8(files.tensor(name, expert))
        yield name, codes, scales
        return
    for expert in range(shape[0]):
        for part, values in zip(parts, files.tensor(name, expert).chunk(len(parts)), strict=True):
            yield f"{experts}.{expert}.{projection(family, part)}.weight", *fp8(values)


def _to_fp8(values: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    if values.dtype not in FLOATS:
        raise ValueError(f"it is {described(values)}, but the model must not be quantised yet.")
    weight = quantize(values[None].to(device), "fp8", BLOCK)
    assert weight.scale is not None
    if not weight.scale.isfinite().all():
        raise ValueError("it has NaN or infinite values.")
    return weight.data[0].cpu(), weight.scale[0].cpu()
