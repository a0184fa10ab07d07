"""What a checkpoint's configuration says of each module's quantisation.

A matrix's own tensors say how it is stored. A rule adds what they cannot show, and stands in for
them where there are none.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Rule:
    format: str = "bf16"  #: One of `Weight`'s.
    scales: str = "block"  #: Or "channel" or "tensor". Groups are blocks of one row.
    block: tuple[int, int] | None = None
    weight_only: bool = True
    symmetric: bool | None = None  #: None if the configuration does not say.
    reordered: bool = False  #: Whether a group's columns are scattered (activation order).
    #: For codes that the tensors alone leave open: "gptq", "gptq_v2", "awq", "w4afp8",
    #: "modelopt" or "fp8".
    packing: str | None = None
    refusal: str | None = None  #: The error, if such weights cannot be read.


@dataclass
class Targets(Generic[T]):
    """Values for modules, by name or by pattern. A name also covers the modules inside it."""

    names: dict[str, T] = field(default_factory=dict)
    patterns: list[tuple[re.Pattern[str], T]] = field(default_factory=list)

    def find(self, module: str) -> T | None:
        for name in _with_parents(module):
            if name in self.names:
                return self.names[name]
        return next((value for pattern, value in self.patterns if pattern.match(module)), None)


@dataclass
class Rules:
    default: Rule = Rule()
    targets: Targets[Rule] = field(default_factory=Targets)
    ignored: Targets[bool] = field(default_factory=Targets)  #: The modules left unquantised.
    #: That of a target which mentions routed experts, in case their real names are not known.
    routed: Rule | None = None

    def for_matrix(self, module: str) -> Rule:
        """For a linear layer whose tensors are quantised, whatever `ignored` says."""
        return self.targets.find(module) or self.default

    def for_module(self, module: str) -> Rule:
        """For a linear layer, an expert or all routed experts, from the configuration alone."""
        inside = ("", ".0.down_proj", ".0.w2", ".down_proj", ".w2")
        names = [module + end for end in inside if is_routed(module) or "0" not in end]
        if any(map(self.ignored.find, names[:3])):
            return Rule()
        rule = next(filter(None, map(self.targets.find, names)), None)
        return rule or (self.routed if is_routed(module) else None) or self.default


def is_routed(target: str) -> bool:
    """Whether a module's name, or a pattern for names, mentions the routed experts."""
    return "experts" in target.replace("shared_experts", "")


def _with_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]
