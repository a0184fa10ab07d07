"""Wrappers of `PreTrainedModel`'s methods, where it would lose our experts or pass us by."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from octomoe.integrations.transformers import registry
from octomoe.integrations.transformers.modules import Replacement
from octomoe.weight import FLOAT_DTYPES

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


@functools.cache
def install() -> None:
    """On the class, since a model may be saved through any module above those that were patched."""
    base: Any = PreTrainedModel
    base.save_pretrained = _saving_as_original(base.save_pretrained)
    base.set_experts_implementation = _then_checked(base.set_experts_implementation)
    for name in ("from_pretrained", "_from_config"):
        setattr(base, name, classmethod(_then_checked(getattr(base, name).__func__)))


def _saving_as_original(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(model: nn.Module, *arguments: Any, **options: Any) -> Any:
        if not any(isinstance(module, Replacement) for module in model.modules()):
            return save(model, *arguments, **options)
        call = inspect.signature(save).bind(model, *arguments, **options)
        call.arguments["state_dict"] = _original_state(model, call.arguments.get("state_dict"))
        return save(*call.args, **call.kwargs)

    return save_pretrained


def _original_state(model: nn.Module, given: dict[str, Tensor] | None) -> dict[str, Tensor]:
    state = dict(model.state_dict() if given is None else given)
    for path, module in model.named_modules():
        if not isinstance(module, Replacement):
            continue
        names = [name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)]
        tensors = {name: state.pop(key) for name in names if (key := f"{path}.{name}") in state}
        if module.format not in FLOAT_DTYPES:
            why = f"has {module.format} experts"
        elif 0 < len(tensors) < len(names) or any(tensor.is_meta for tensor in tensors.values()):
            why = "has experts that are offloaded or missing from state_dict"
        else:
            original = module.as_original(tensors) if tensors else ()
            state |= {f"{path}.{name}": tensor for name, tensor in original}
            continue
        raise ValueError(
            f"save_pretrained: {path} {why}, which transformers could not load again, so nothing "
            "was written. Save the model before patching, write a checkpoint with `octomoe "
            "quantize`, or keep state_dict() for a model that is patched alike."
        )
    return state


def _then_checked(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(owner: Any, *arguments: Any, **options: Any) -> Any:
        result = method(owner, *arguments, **options)
        made = result[0] if isinstance(result, tuple) else result
        _say_if_unreached(owner if made is None else made)
        return result

    return checked


def _say_if_unreached(model: Any) -> None:
    config = model.config.get_text_config()
    sizes = getattr(config, "ffn_config", config)
    if (
        getattr(config, "_experts_implementation", None) == registry.NAME
        and any(getattr(sizes, name, None) for name in _EXPERT_COUNTS)
        and not any(registry.reaches(m) or isinstance(m, Replacement) for m in model.modules())
    ):
        warnings.warn(
            f'{type(model).__name__} does not run on octomoe: experts_implementation="octomoe" '
            "does not reach its experts. For Llama 4 and gpt-oss in MXFP4, call "
            "octomoe.integrations.transformers.patch(model).",
            stacklevel=3,
        )
