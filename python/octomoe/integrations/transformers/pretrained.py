"""`from_pretrained`: transformers' model, with its routed experts read by our loader."""

import copy
import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import torch

from octomoe import _arguments as arguments
from octomoe._matrices import matrices_of, with_matrices
from octomoe._recipe import Recipe, check_format
from octomoe.checkpoint import dense, hub
from octomoe.checkpoint.blocks import find_blocks
from octomoe.checkpoint.files import CONFIG, Files
from octomoe.checkpoint.routed import Routed
from octomoe.checkpoint.storage import Storage
from octomoe.experts import Experts
from octomoe.hybrid import placement, slices
from octomoe.hybrid.experts import Hybrid
from octomoe.integrations.transformers import registry
from octomoe.weight import FLOAT_DTYPES

_CALL = "from_pretrained"
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
#: These would have transformers read or split the experts itself.
_REFUSED = (
    "quantization_config",
    "state_dict",
    "gguf_file",
    "variant",
    "tp_plan",
    "distributed_config",
    "experts_implementation",
    "output_loading_info",
)
_GENERATION = "generation_config.json"


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    format: str | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
    gpu_bytes: int | None = None,
    counts: Any = None,
    **options: Any,
) -> Any:
    """transformers' model, with its routed experts packed as they are stored and run by octomoe.

    Args:
        name: A folder, or a name on the Hub.
        format: Quantises unquantised experts one at a time as they are read, as `patch` would.
        group_size: As in `patch`, and so are `zero_points`, `gpu_bytes` and `counts`.
        options: Go to transformers, such as `device_map`, `dtype` or `revision`.
    """
    from transformers.utils.logging import tqdm

    from octomoe.integrations.transformers import skeleton

    if not isinstance(name, str | os.PathLike):
        raise arguments.wrong_type(_CALL, "name", name, "a str or a path")
    if refused := [option for option in _REFUSED if options.get(option)]:
        raise ValueError(f"{_CALL}: {refused[0]} was given, but only transformers' own takes it.")
    recipe = Recipe.of(_CALL, format, group_size, zero_points)
    placement.check_budget(_CALL, gpu_bytes, counts)
    files = Files(_folder(name, options))
    storage = Storage(files)
    blocks = {block.index: Routed(storage, block, recipe) for block in find_blocks(storage)}
    routed = {tensor for block in blocks.values() for tensor in block.tensor_names()}
    state = {key: skeleton.Deferred(read) for key, read in dense.readers(storage, routed).items()}
    plans: list[_Plan] = []

    def empty(model: Any) -> None:
        modules = skeleton.modules_by_layer(model)
        if not modules:
            raise ValueError(f"{_CALL}: {type(model).__name__} has no experts that octomoe knows.")
        if missing := modules.keys() - blocks.keys():
            raise ValueError(f"{_CALL}: {files.name} has no router for layer {min(missing)}.")
        plans.extend(_Plan.of(blocks[index], model.config.dtype) for index in modules)
        check_format(_CALL, format, {own for plan in plans for own in plan.stored})
        if gpu_bytes is not None:
            _share_budget(plans, gpu_bytes, counts)
        for plan, paths in zip(plans, modules.values(), strict=True):
            for path in paths:
                room = 0 if plan.vacancies else len(plan.resident) * plan.expert_bytes
                vacancy = skeleton.Vacancy(model, path, plan.routed.block.config, room)
                plan.vacancies.append(vacancy)

    registry.register()
    kind, options = _class_and_options(files, options)
    model = kind.from_pretrained(
        None, state_dict=state, quantization_config=skeleton.Emptying(empty), **options
    )
    for plan in tqdm(plans, desc="Quantising experts" if recipe else "Loading experts"):
        device, *_ = [vacancy.clear() for vacancy in plan.vacancies]
        experts = plan.read(device)
        for index, vacancy in enumerate(plan.vacancies):
            vacancy.fill(experts).is_tied = index > 0
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    return model


@dataclasses.dataclass
class _Plan:
    """For one block."""

    routed: Routed
    stored: set[str]  #: Its first expert's formats.
    expert_bytes: int
    resident: list[int]
    vacancies: list[Any] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, routed: Routed, dtype: torch.dtype) -> "_Plan":
        """Unquantised experts are narrowed to the model's type, but never widened."""
        like = routed.stored(0)
        is_wider = like.down.scale is None and like.down.data.itemsize > dtype.itemsize
        if routed.recipe is None and is_wider:
            narrow = next(name for name, own in FLOAT_DTYPES.items() if own == dtype)
            routed.recipe = Recipe(narrow, None)
        stored = {str(weight.format) for weight in matrices_of(like)}
        if routed.recipe is not None:
            like = with_matrices(like, routed.recipe.apply_to_experts(like, None))
        return cls(routed, stored, slices.expert_bytes(like), list(range(routed.count)))

    def read(self, device: torch.device) -> Experts | Hybrid:
        count, activation = self.routed.count, self.vacancies[0].activation
        gather = functools.partial(self.routed.read, device, activation)
        experts = (
            gather(range(count), slices.allocating_on(device))
            if len(self.resident) == count
            else placement.build(gather, range(count), self.resident, count, device)
        )
        self.routed.refuse_unread()
        return experts


def _share_budget(plans: list[_Plan], gpu_bytes: int, counts: Any) -> None:
    sizes = [(plan.routed.count, plan.expert_bytes) for plan in plans]
    uses = placement.checked_counts(_CALL, counts, len(plans), max(sizes)[0])
    for plan, resident in zip(plans, placement.choose(sizes, gpu_bytes, uses), strict=True):
        plan.resident = resident


def _folder(name: str | os.PathLike[str], options: dict[str, Any]) -> str | Path:
    """Fetches a Hub model's configuration and weights, and takes the options for that."""
    fetching = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    inner = options.pop("subfolder", "")
    if not isinstance(name, str) or Path(name).exists() or not hub.is_name(name):
        return Path(name, inner)
    from huggingface_hub import snapshot_download

    wanted = [Path(inner, pattern).as_posix() for pattern in ("*.json", "*.safetensors")]
    copies = [Path(inner, pattern).as_posix() for pattern in ("*/*", "consolidated*")]
    folder = snapshot_download(name, allow_patterns=wanted, ignore_patterns=copies, **fetching)
    return Path(folder, inner)


def _class_and_options(files: Files, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What transformers would find in the folder, were it given one."""
    import transformers

    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    config = options.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        config, options = transformers.AutoConfig.from_pretrained(
            config or files.folder, return_unused_kwargs=True, **options
        )
    config = copy.deepcopy(config)
    for own in (config, config.get_text_config(), config.get_text_config(decoder=True)):
        vars(own).pop("quantization_config", None)
    if dtype == "auto":
        dtype = config.dtype or _first_float_type(files)
    names = [name for name in config.architectures or () if hasattr(transformers, name)]
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not names and type(config) not in causal:
        raise ValueError(
            f"{files.path(CONFIG)}: architectures is {config.architectures!r}, but must name a "
            "class of transformers."
        )
    kind = getattr(transformers, names[0]) if names else causal[type(config)]
    if kind.can_generate() and "generation_config" not in options:
        legacy: dict[str, Any] = {"config_file_name": CONFIG, "_from_model_config": True}
        generation = getattr(kind, "generation_config_class", transformers.GenerationConfig)
        options["generation_config"] = generation.from_pretrained(
            files.folder, **({} if files.has(_GENERATION) else legacy)
        )
    return kind, options | {"config": config, "dtype": dtype}


def _first_float_type(files: Files) -> torch.dtype:
    """That of the embeddings, which no scheme quantises, or else of any weight."""
    names = sorted(files.shards, key=lambda name: ("embed" not in name, "weight" not in name))
    dtypes = (files.tensor(name, 0).dtype for name in names if all(files.shape(name) or [0]))
    return next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES.values()), torch.float32)
