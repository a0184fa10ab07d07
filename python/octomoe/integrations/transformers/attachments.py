"""What hangs on a module that `patch` replaces: hooks, adapters and accelerate's offloading."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrize

from octomoe.integrations.transformers.modules import Replacement

_CALL_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
)
_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def refuse_what_would_be_lost(model: nn.Module, name: str, holder: nn.Module) -> None:
    """`holder` has the weights. It is the module of that name, or a child that will vanish."""
    module = model.get_submodule(name)
    hooks = _STATE_HOOKS if holder is module else _STATE_HOOKS + _CALL_HOOKS
    if name.endswith("base_layer") or hasattr(holder, "base_layer"):
        lost = "an adapter on its experts. Merge it first, as with merge_and_unload()"
    elif parametrize.is_parametrized(holder):
        lost = "parametrised weights. Remove the parametrisation first"
    elif any(getattr(holder, kind) for kind in hooks):
        lost = "hooks on its experts that would not run. Remove them first"
    elif any(_has_own_forward(part) for part in (module, holder)):
        lost = "a forward that is not its class's. Remove it first"
    else:
        return
    raise ValueError(f"patch: {name} must be replaced, but has {lost}.")


def _has_own_forward(module: Any) -> bool:
    forward = module._old_forward if hasattr(module, "_hf_hook") else module.forward
    return getattr(forward, "__func__", None) is not type(module).forward


def with_weights(holder: Any) -> contextlib.AbstractContextManager[Any]:
    """Brings offloaded weights to the CPU meanwhile."""
    if _offloading(holder) is None:
        return contextlib.nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(holder, torch.device("cpu"))  # type: ignore[no-any-return]


def is_absent(holder: nn.Module) -> bool:
    return _offloading(holder) is None and any(p.is_meta for p in holder.parameters(recurse=False))


def execution_device(holder: nn.Module) -> torch.device | None:
    """Where offloaded weights go for a call."""
    hook = _offloading(holder)
    return None if hook is None else torch.device(hook.execution_device)


def _offloading(module: Any) -> Any:
    hook = getattr(module, "_hf_hook", None)
    return next((h for h in getattr(hook, "hooks", [hook]) if getattr(h, "offload", False)), None)


def move_hooks(old: Any, new: Replacement) -> None:
    """The same dictionaries, so that the hooks' handles still remove them."""
    for kind in (*_CALL_HOOKS, "_is_full_backward_hook"):
        vars(new)[kind] = vars(old)[kind]
    new.training = old.training
    if hasattr(old, "_hf_hook") and _offloading(old) is None:
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)


def offload_like(holder: nn.Module, new: Replacement) -> None:
    """Weights that were on disk go to a mapped file, and visit a GPU for each call as before."""
    if (hook := _offloading(holder)) is None:
        return
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    store, prefix = hook.weights_map.dataset, hook.weights_map.prefix
    tensors = dict(new.named_buffers(recurse=False))
    name, _ = next(holder.named_buffers(recurse=False), None) or next(holder.named_parameters())
    if prefix + name not in getattr(store, "state_dict", store):
        with tempfile.TemporaryDirectory(dir=store.save_folder) as folder:
            path = Path(folder, "experts.safetensors")
            save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
            new._buffers.update(tensors := load_file(path))  # The mapping outlives the name.
    if (device := torch.device(hook.execution_device)).type != "cpu":
        visiting = AlignDevicesHook(device, offload=True, weights_map=tensors, offload_buffers=True)
        add_hook_to_module(new, visiting)
