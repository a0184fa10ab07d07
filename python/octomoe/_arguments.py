"""Turning Python arguments into the plain values that the binding takes.

Only their Python types are checked here. Shapes, dtypes and ranges are checked in C++.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import TypeGuard, TypeVar

import torch

Spec = tuple[object, ...]
T = TypeVar("T")
E = TypeVar("E", bound=Exception)


def refusal(kind: type[E], call: str, argument: str, problem: str) -> E:
    """An error that keeps its parts, as the library's do, so that a caller can rename them."""
    error = kind(f"{call}: {argument} {problem}")
    vars(error).update(argument=argument, problem=problem)
    return error


def rename(error: Exception, call: str, name_of: Callable[[str], str]) -> None:
    """Makes a refusal that of another call and argument. Other errors stay as they are."""
    parts = vars(error)
    if "argument" in parts:
        renamed = refusal(type(error), call, name_of(parts["argument"]), parts["problem"])
        error.args = renamed.args
        parts.update(vars(renamed))


def wrong_value(call: str, name: str, problem: str) -> ValueError:
    return refusal(ValueError, call, name, problem)


def wrong_type(call: str, name: str, value: object, expected: str) -> TypeError:
    return refusal(TypeError, call, name, f"is a {type(value).__name__}, but must be {expected}.")


def instance(call: str, name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        package = kind.__module__.partition(".")[0]
        raise wrong_type(call, name, value, f"of type {package}.{kind.__name__}")
    return value


def tensor(call: str, name: str, value: object) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else instance(call, name, value, torch.Tensor)


def choice(call: str, name: str, value: object, names: Sequence[str]) -> int:
    """The index of `value` in `names`, which follow the order of a C++ enum."""
    if not isinstance(value, str) or value not in names:
        expected = ", ".join(map(repr, names))
        raise wrong_value(call, name, f"is {value!r}, but must be one of {expected}.")
    return names.index(value)


def _is_integer(value: object) -> TypeGuard[numbers.Integral]:
    return not isinstance(value, bool) and isinstance(value, numbers.Integral)


def integer(call: str, name: str, value: object) -> int:
    if not _is_integer(value):
        raise wrong_type(call, name, value, "an int")
    if abs(int(value)) >= 2**63:
        raise wrong_value(call, name, f"is {value}, but must fit 64 bits.")
    return int(value)


def optional_integer(call: str, name: str, value: object) -> int | None:
    return None if value is None else integer(call, name, value)


def number(call: str, name: str, value: object) -> float:
    if not isinstance(value, (float, numbers.Real)):
        raise wrong_type(call, name, value, "a number")
    return float(value)


def flag(call: str, name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(call, name, value, "True or False")
    return value


def extent(call: str, name: str, value: object) -> tuple[int, int]:
    if not isinstance(value, tuple | list) or len(value) != 2 or not all(map(_is_integer, value)):
        raise refusal(TypeError, call, name, f"is {value!r}, but must be a pair of ints.")
    return integer(call, name, value[0]), integer(call, name, value[1])
