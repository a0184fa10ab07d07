"""Errors in the words of the function that the user called."""

import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, ParamSpec, TypeVar, get_args

from torch import Tensor

from octomoe import _arguments as arguments

P = ParamSpec("P")
T = TypeVar("T")

#: Stands for the call's name in a message, until `reworded` puts that in.
CALL = "compat"

PACKED = "octomoe reads weights as the checkpoint stores them, not as packed for another kernel"

#: What vLLM and SGLang call the library's arguments.
ENGINE_NAMES = {
    "x": "hidden_states",
    "x_scale": "a1_scale",
    "ids": "topk_ids",
    "weights": "topk_weights",
    "scale": "routed_scaling_factor",
} | {
    f"{ours}.{field}": name
    for ours, theirs in (("gate_up", "w1"), ("gate", "w1"), ("up", "w1"), ("down", "w2"))
    for field, name in (
        ("data", theirs),
        ("scale", f"{theirs}_scale"),
        ("zero", f"{theirs}_zp"),
        ("bias", f"{theirs}_bias"),
        ("block", "block_shape"),
    )
}


def _never_taken(annotation: object) -> tuple[type, ...]:
    """In lists this long, an argument one place off lands in a flag, which would just be true."""
    if annotation is bool:
        return (Tensor, str)
    kinds = get_args(annotation) or (annotation,)
    return () if {Tensor, Any, object} & set(kinds) else (Tensor,)


def reworded(names: Mapping[str, str]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Has a function's errors begin with its own name, and its name for the argument."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        parameters = inspect.signature(function).parameters
        never = {name: _never_taken(each.annotation) for name, each in parameters.items()}

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                for name, value in (*zip(never, args, strict=False), *kwargs.items()):
                    if name in never and isinstance(value, never[name]):
                        kind = inspect.formatannotation(parameters[name].annotation)
                        raise arguments.wrong_type(CALL, name, value, f"of type {kind}")
                return function(*args, **kwargs)
            except (TypeError, ValueError) as error:
                arguments.rename(error, function.__name__, lambda name: names.get(name, name))
                raise

        return call

    return decorate


def refuse(name: str, value: object, expected: str) -> NoReturn:
    came = "was given" if isinstance(value, Tensor) else f"is {value!r}"
    raise arguments.wrong_value(CALL, name, f"{came}, but must be {expected}.")


def require(name: str, value: object, only: object, reason: str) -> None:
    """For an option that has one supported value."""
    if isinstance(value, Tensor) or value != only:
        refuse(name, value, f"{only!r}: {reason}")


def look_up(name: str, value: object, table: Mapping[Any, T]) -> T:
    """`value` may also be a member of one of the peers' enums."""
    key = value.value if isinstance(value, enum.Enum) else value
    if key is None or isinstance(key, str | int):
        for known, meaning in table.items():  # In a trace, key may be a symbol, which has no hash.
            if key == known:
                return meaning
    refuse(name, value, f"one of {', '.join(map(repr, table))}")


def shaped(name: str, value: object, meaning: str, *sizes: int | None) -> Tensor:
    """A size of None stands for any."""
    tensor = arguments.tensor(CALL, name, value)
    if tensor.dim() != len(sizes) or any(
        size is not None and size != actual
        for size, actual in zip(sizes, tensor.shape, strict=True)
    ):
        expected = ", ".join("any" if size is None else str(size) for size in sizes)
        raise arguments.wrong_value(
            CALL, name, f"has shape {list(tensor.shape)}, but must be [{expected}] ({meaning})."
        )
    return tensor
