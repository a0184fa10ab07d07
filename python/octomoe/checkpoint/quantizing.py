"""Writing a checkpoint whose experts are block FP8, as transformers loads it."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from octomoe.checkpoint.config import read_config
from octomoe.checkpoint.family import Family as Config
from octomoe.checkpoint.files import CONFIG, INDEX, PICKLES, Files
from octomoe.checkpoint.matrices import projection_name
from octomoe.weight import quantize

BLOCK = (128, 128)

_EXPERT = re.compile(
    r".*\.experts\.(\d+\.(gate_proj|up_proj|down_proj|w[123])\.weight|gate_up_proj|down_proj)"
)


class Summary(NamedTuple):
    quantized_tensors: int
    bytes_before: int
    bytes_after: int


def quantize_checkpoint(
    files: Files,
    output: Path,
    device: torch.device,
    progress: Callable[[list[str]], Iterable[str]] = iter,
) -> Summary:
    """Holds one shard at a time. `output` appears only when it is whole."""
    config = read_config(files)
    _check(files, config, output)
    numbered = files.json(CONFIG).get("model_type") in ("mixtral", "deepseek_v4")
    shards: dict[str, str] = {}
    kept = {"lm_head"}  # Which is in no file when it is tied.
    count = before = after = 0
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for name in files.names():
            if not name.endswith((*PICKLES, ".safetensors", ".index.json", ".gguf")):
                shutil.copyfile(files.path(name), draft / name)

        for shard in progress(sorted(set(files.shards.values()))):
            tensors = {}
            for name in (name for name, file in files.shards.items() if file == shard):
                tensor = files.tensor(name)
                before += tensor.nbytes
                if not _EXPERT.fullmatch(name):
                    tensors[name] = tensor
                    kept |= {name.removesuffix(".weight")} if tensor.dim() == 2 else set()
                    continue
                with files.blamed_for(name):
                    for own, matrix in _matrices(name, tensor, numbered=numbered):
                        tensors[own], tensors[f"{own}_scale_inv"] = _to_fp8(matrix, device)
                        count += 1
            (draft / shard).parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, draft / shard, metadata={"format": "pt"})
            shards |= dict.fromkeys(tensors, shard)
            after += sum(tensor.nbytes for tensor in tensors.values())

        scheme = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": BLOCK,
            "modules_to_not_convert": sorted(kept),
        }
        documents = {
            CONFIG: files.json(CONFIG) | {"quantization_config": scheme},
            INDEX: {"metadata": {"total_size": after}, "weight_map": shards},
        }
        for name, document in documents.items():
            (draft / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        draft.rename(output)
    return Summary(count, before, after)


def _check(files: Files, config: Config, output: Path) -> None:
    if output.exists():
        raise ValueError(f"output is {str(output)!r}, but must not exist yet.")
    if not output.parent.is_dir():
        raise ValueError(f"output is {str(output)!r}, but its parent folder is missing.")
    if files.json(CONFIG).get("quantization_config"):
        raise ValueError(
            f"{files.path(CONFIG)} has a quantization_config, but the model must not be "
            "quantised yet."
        )
    if config.transposed:
        raise ValueError(
            f"{files.name} has transposed experts, which transformers cannot load as block FP8."
        )
    if config.hidden % BLOCK[0] or config.intermediate % BLOCK[0]:
        raise ValueError(
            f"{files.name} has experts of {config.hidden} x {config.intermediate}, but "
            f"transformers needs multiples of {BLOCK[0]} for block FP8."
        )
    if not any(map(_EXPERT.fullmatch, files.shards)):
        raise ValueError(f"{files.name} has no experts' weights.")


def _matrices(
    name: str, tensor: torch.Tensor, *, numbered: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each expert's own. When transformers expands FP8, it would leave a stack of them unscaled."""
    experts, _, key = name.rpartition(".")
    if key == "weight":
        yield name, tensor
        return
    if tensor.dim() != 3:
        raise ValueError(f"it has shape {list(tensor.shape)}, but must have 3 axes.")
    parts = ("down",) if key == "down_proj" else ("gate", "up")
    projections = [projection_name(part, numbered=numbered) for part in parts]
    for expert, own in enumerate(tensor):
        for projection, matrix in zip(projections, own.chunk(len(projections)), strict=True):
            yield f"{experts}.{expert}.{projection}.weight", matrix


def _to_fp8(matrix: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    weight = quantize(matrix[None].to(device), "fp8", BLOCK)
    assert weight.scale is not None
    if not weight.scale.isfinite().all():
        raise ValueError("it has NaN or infinite values.")
    return weight.data[0].cpu(), weight.scale[0].cpu()
