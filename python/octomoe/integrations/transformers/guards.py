"""Wrappers of `PreTrainedModel`'s methods, where it would lose our experts or pass us by."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from octomoe.integrations.transformers import registry
from octomoe.integrations.transformers.modules import Replacement
from octomoe.integrations.transformers.saving import saved_state

#: transformers' way back to these families' published names goes wrong for numbered experts.
_MISNAMING = ("ergo", "hy_v4", "step3p")
#: For this one it looks for the experts' parameters.
_NEEDING_PARAMETERS = "qwen3_vl_moe"
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


@functools.cache
def install() -> None:
    """On the class, since a model may be saved through any module above those that were patched."""
    base: Any = PreTrainedModel
    base.save_pretrained = _saving_experts(base.save_pretrained)
    base.num_parameters = _counting_experts(base.num_parameters)
    base.set_experts_implementation = _then_checked(base.set_experts_implementation)
    for name in ("from_pretrained", "_from_config"):
        setattr(base, name, classmethod(_then_checked(getattr(base, name).__func__)))


def _saving_experts(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
        if not any(isinstance(module, Replacement) for module in model.modules()):
            return save(model, *arguments, **options)
        call = inspect.signature(save).bind(model, *arguments, **options)
        state, description = saved_state(model, call.arguments.get("state_dict"))
        call.arguments["state_dict"] = state
        kind = model.config.model_type
        if kind.startswith(_NEEDING_PARAMETERS) or (description and kind.startswith(_MISNAMING)):
            call.arguments["save_original_format"] = False
        if description is None:
            return save(*call.args, **call.kwargs)
        model.config.quantization_config = description
        try:
            return save(*call.args, **call.kwargs)
        finally:
            del model.config.quantization_config

    return save_pretrained


def _counting_experts(count: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(count)
    def num_parameters(
        model: nn.Module, only_trainable: bool = False, *arguments: Any, **options: Any
    ) -> int:
        ours = [m for m in model.modules() if isinstance(m, Replacement) and not m.is_tied]
        frozen = 0 if only_trainable else sum(module.parameter_count for module in ours)
        return count(model, only_trainable, *arguments, **options) + frozen

    return num_parameters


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
