"""SGLang's four other ways to call `fused_experts_impl`.

Each takes that function's arguments in the same order, less those that it sets itself.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from torch import Tensor

from octomoe import _arguments as arguments
from octomoe.compat._errors import CALL, reworded
from octomoe.compat.sglang.config import MoeRunnerConfig, StandardTopKOutput, options_of
from octomoe.compat.sglang.experts import fused_experts_impl

F = TypeVar("F", bound=Callable[..., object])

_PARAMETERS = inspect.signature(fused_experts_impl).parameters
_DEFAULT_CONFIG = MoeRunnerConfig()


def _after_w2(without: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in list(_PARAMETERS)[3:] if name not in (*without, "defer_sum"))


_OUTPLACE = _after_w2(["inplace"])
_INPLACE = _after_w2(["inplace", "no_combine", "no_combine_keep_router_weight"])
_CONFIGURED = _after_w2(["topk_weights", "topk_ids", *options_of(_DEFAULT_CONFIG)])


def _takes(names: Sequence[str]) -> Callable[[F], F]:
    """Spells out `*args` and `**kwargs` for `help` and `inspect.signature`."""

    def decorate(function: F) -> F:
        own = inspect.signature(function)
        parameters = [*list(own.parameters.values())[:-2], *map(_PARAMETERS.__getitem__, names)]
        vars(function)["__signature__"] = own.replace(parameters=parameters)
        return function

    return decorate


def _named(names: Sequence[str], args: Sequence[object]) -> dict[str, Any]:
    if len(args) > len(names):
        raise arguments.refusal(
            TypeError,
            CALL,
            f"{len(args) - len(names)} arguments",
            f"came after the last, {names[-1]}.",
        )
    return dict(zip(names, args, strict=False))


@reworded({})
@_takes(_INPLACE)
def inplace_fused_experts(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, *args: Any, **kwargs: Any
) -> None:
    """`fused_experts_impl` into `hidden_states`."""
    fused_experts_impl(hidden_states, w1, w2, **_named(_INPLACE, args), **kwargs, inplace=True)


@reworded({})
@_takes(_OUTPLACE)
def outplace_fused_experts(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """`fused_experts_impl` into a new tensor."""
    return fused_experts_impl(
        hidden_states, w1, w2, **_named(_OUTPLACE, args), **kwargs, inplace=False
    )


@reworded({"gemm1_limit": "gemm1_clamp_limit"})
@_takes(_CONFIGURED)
def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_output: StandardTopKOutput,
    moe_runner_config: MoeRunnerConfig,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """`fused_experts_impl` with the options of a config: ours, or SGLang's own."""
    if not isinstance(topk_output, tuple) or len(topk_output) != len(StandardTopKOutput._fields):
        raise arguments.wrong_type(CALL, "topk_output", topk_output, "a StandardTopKOutput")
    weights, ids, _ = topk_output
    named, options = _named(_CONFIGURED, args), options_of(moe_runner_config)
    return fused_experts_impl(hidden_states, w1, w2, weights, ids, **named, **kwargs, **options)


@reworded({"gemm1_limit": "gemm1_clamp_limit"})
@_takes(_CONFIGURED)
def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_output: StandardTopKOutput,
    moe_runner_config: MoeRunnerConfig = _DEFAULT_CONFIG,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """`fused_experts` with a default config, which overwrites `hidden_states`."""
    return fused_experts(hidden_states, w1, w2, topk_output, moe_runner_config, *args, **kwargs)
