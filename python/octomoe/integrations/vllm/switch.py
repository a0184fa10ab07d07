"""Makes "octomoe" a value of vLLM's `moe_backend`.

The variable only sets that value. So vLLM's caches of compiled models and of loaded weights, which
are keyed by it, never mix our layers with its own.
"""

from typing import Any, Literal, get_args

from vllm.config import get_current_vllm_config, kernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from octomoe.integrations import _plugins
from octomoe.integrations.vllm import BACKEND, VARIABLE

_own_names = get_args(kernel.InTreeMoEBackend)
_own_defaults = kernel.KernelConfig.set_platform_defaults
_own_post_init = FusedMoEConfig.__post_init__


def install() -> None:
    # `Platform.get_moe_backends` would also put us first in the FP8 oracle's "auto" order.
    kernel.InTreeMoEBackend = Literal[(*_own_names, BACKEND)]
    kernel.KernelConfig.set_platform_defaults = _defaults
    FusedMoEConfig.__post_init__ = _post_init


def chosen_backend() -> str:
    return str(get_current_vllm_config().kernel_config.moe_backend)


def _defaults(config: Any, vllm_config: Any) -> None:
    if config.moe_backend == "auto" and _plugins.is_on(VARIABLE):
        config.moe_backend = BACKEND
    _own_defaults(config, vllm_config)


def _post_init(moe: Any) -> None:
    """A layer that we leave gets vLLM's own choice, from oracles that do not know our name."""
    if moe.moe_backend == BACKEND:
        moe.moe_backend = "auto"
    _own_post_init(moe)
