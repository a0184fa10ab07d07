"""Writing a checkpoint whose routed experts are block FP8, as transformers loads it."""

import itertools
import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from octomoe.checkpoint import copying
from octomoe.checkpoint.blocks import Block, Matrix, find_blocks
from octomoe.checkpoint.config import family_name
from octomoe.checkpoint.files import CONFIG, Files
from octomoe.checkpoint.methods import find_description
from octomoe.checkpoint.schemes.floats import FLOATS
from octomoe.checkpoint.schemes.parts import described
from octomoe.checkpoint.storage import Storage
from octomoe.weight import quantize

BLOCK = (128, 128)

# When transformers expands FP8 to BF16, it scales each expert's own tensors, but not a stack. So
# stacks are split, except for the families that it loads only as stacks.
_ONLY_STACKS = (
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
#: The families whose matrices transformers knows by numbers.
_NUMBERED = (
    "deepseek_v4",
    "kimi_linear",
    "lfm2_moe",
    "minimax",
    "minimax_m2",
    "minimax_m3_vl",
    "mistral_large4",
    "mixtral",
)
_NUMBERS = {"gate": "w1", "up": "w3", "down": "w2"}
_NO_FP8 = ("jetmoe", "muse_spark")


class Summary(NamedTuple):
    quantized_tensors: int
    bytes_before: int
    bytes_after: int
    left_out: dict[str, str]  #: Why, for each file or folder.


def quantize_checkpoint(
    files: Files,
    output: Path,
    device: torch.device,
    progress: Callable[[list[str]], Iterable[str]] = iter,
) -> Summary:
    """Holds one new shard at a time. `output` appears only when it is whole."""
    copying.check_output(output)
    _refuse_unsuitable(files)
    for shard in files.shard_names:
        files.shard(shard)
    family, experts = family_name(files), _expert_tensors(files)
    replaced = {CONFIG, files.entry, *files.shard_names}
    copied, left_out = copying.other_files(files, replaced)

    shards: dict[str, str] = {}
    count = before = after = 0
    with copying.drafting(files.folder, output) as draft:
        for name in copied:
            files.path(name)
            draft.copy(name)
        names = progress(sorted(files.shards, key=files.shards.__getitem__))
        for shard, own in itertools.groupby(names, key=files.shards.__getitem__):
            tensors: dict[str, Tensor] = {}
            for name in own:
                before += files.shard(shard).nbytes(name)
                if name not in experts:
                    tensors[name] = files.tensor(name)
                    continue
                for key, *pair in _quantized(files, name, experts[name], family, device):
                    tensors[key], tensors[f"{key}_scale_inv"] = pair
                    count += 1
            _save(tensors, draft.create(shard), files.shard(shard).metadata, output)
            shards |= dict.fromkeys(tensors, shard)
            after += sum(tensor.nbytes for tensor in tensors.values())

        description = _description(files, set(experts), copied)
        documents = {CONFIG: files.json(CONFIG) | {"quantization_config": description}}
        if files.entry.endswith(".json"):
            metadata = files.json(files.entry).get("metadata")
            metadata = (metadata if isinstance(metadata, dict) else {}) | {"total_size": after}
            documents[files.entry] = {"metadata": metadata, "weight_map": shards}
        for name, document in documents.items():
            draft.create(name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    if family in _ONLY_STACKS:
        warnings.warn(
            f"transformers loads {output} rightly only on a GPU with FP8. Elsewhere it drops the "
            f"scales of {family}'s stacked experts, so there load the original model and call "
            'octomoe.integrations.transformers.patch(model, format="fp8").',
            stacklevel=2,
        )
    return Summary(count, before, after, left_out)


def _refuse_unsuitable(files: Files) -> None:
    """What config.json shows, before any shard is fetched."""
    if (description := find_description(files)) is not None:
        raise ValueError(
            f"{description.where}quant_method is {description.values.get('quant_method')!r}, but "
            "the model must not be quantised yet."
        )
    if (family := family_name(files)) in _NO_FP8:
        raise ValueError(
            f"{files.name} has {family}'s experts, which transformers cannot load as block FP8."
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
    if not found:
        raise ValueError(f"{files.name} has no experts' weights.")
    return found


def _refuse_block(files: Files, block: Block) -> None:
    config = block.config
    if config.biased or config.transposed or block.routed()[0].transposed:
        raise ValueError(
            f"{files.name} has transposed or biased experts, which transformers cannot load as "
            "block FP8."
        )
    if config.expert_hidden % BLOCK[0] or config.intermediate % BLOCK[0]:
        raise ValueError(
            f"{files.name} has experts of {config.expert_hidden} x {config.intermediate}, but "
            f"transformers needs multiples of {BLOCK[0]} for block FP8."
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
    if family in _ONLY_STACKS or not experts.endswith(".experts"):
        codes = torch.empty(shape, dtype=torch.float8_e4m3fn, device="cpu")
        grid = (shape[0], shape[1] // BLOCK[0], shape[2] // BLOCK[1])
        scales = torch.empty(grid, dtype=torch.float32, device="cpu")
        for expert in range(shape[0]):
            codes[expert], scales[expert] = fp8(files.tensor(name, expert))
        yield name, codes, scales
        return
    for expert in range(shape[0]):
        for part, values in zip(parts, files.tensor(name, expert).chunk(len(parts)), strict=True):
            projection = _NUMBERS[part] if family in _NUMBERED else f"{part}_proj"
            yield f"{experts}.{expert}.{projection}.weight", *fp8(values)


def _to_fp8(values: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    if values.dtype not in FLOATS:
        raise ValueError(f"it is {described(values)}, but the model must not be quantised yet.")
    weight = quantize(values[None].to(device), "fp8", BLOCK)
    assert weight.scale is not None
    if not weight.scale.isfinite().all():
        raise ValueError("it has NaN or infinite values.")
    return weight.data[0].cpu(), weight.scale[0].cpu()


def _save(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str], output: Path) -> None:
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata=metadata | {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{output / path.name} cannot be written: {error}") from None
    path.chmod(mode)  # The library renames a private file over it.


def _description(files: Files, quantized: set[str], copied: list[str]) -> dict[str, Any]:
    """Engines take every linear layer and every set of experts for FP8, unless it is listed."""
    shapes = {name: files.shape(name) for name in files.shards.keys() - quantized}
    for name in copied:
        if name.endswith(".safetensors") and "/" not in name and not name.startswith("adapter"):
            shapes |= {key: files.shard(name).shape(key) for key in files.shard(name).names}
    holders = {name.partition(".experts.")[0] for name in quantized}
    kept = {"lm_head"}  # Which is in no file when it is tied.
    for name, shape in shapes.items():
        block, experts, _ = name.partition(".experts.")
        if experts and block not in holders:
            kept.add(f"{block}.experts")
        if len(shape) == 2:
            kept.add(name.removesuffix(".weight"))
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": BLOCK,
        "modules_to_not_convert": sorted(kept),
    }
