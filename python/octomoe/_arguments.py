"""Turning Python arguments into the plain values that the binding takes.

Only their Python types are checked here. Shapes, dtypes and ranges are checked in C++.
"""

import numbers
from collections.abc import Sequence
from typing import TypeVar

import torch

Spec = tuple[object, ...]
T = TypeVar("T")


def wrong_type(call: str, name: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{call}: {name} is a {type(value).__name__}, but must be {expected}.")


def instance(call: str, name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        package = kind.__module__.partition(".")[0]
        raise wrong_type(call, name, value, f"of type {package}.{kind.__name__}")
    return value


def tensor(call: str, name: str, value: object) -> torch.Tensor:
    return instance(call, name, value, torch.Tensor)


def choice(call: str, name: str, value: object, names: Sequence[str]) -> int:
    """The index of `value` in `names`, which follow the order of a C++ enum."""
    if not isinstance(value, str) or value not in names:
        expected = ", ".join(map(repr, names))
        raise ValueError(f"{call}: {name} is {value!r}, but must be one of {expected}.")
    return names.index(value)


def integer(call: str, name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise wrong_type(call, name, value, "an int")
    if abs(int(value)) >= 2**63:
        raise ValueError(f"{call}: {name} is {value}, but must fit 64 bits.")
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
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{call}: {name} is {value!r}, but must be a pair (rows, columns).")
    return integer(call, f"{name}[0]", value[0]), integer(call, f"{name}[1]", value[1])
