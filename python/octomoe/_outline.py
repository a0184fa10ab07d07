"""A part of a module without its tensors, from which it is made again round others."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from octomoe._nests import named_tensors
from octomoe._ops import Packed
from octomoe.weight import FOUR_BIT, Weight


def _fields_of(part: Any) -> dict[str, Any]:
    if isinstance(part, tuple):
        return {str(index): field for index, field in enumerate(part)}
    return {own.name: getattr(part, own.name) for own in dataclasses.fields(part) if own.init}


@dataclasses.dataclass(frozen=True)
class Outline:
    """Of a tensor, or of a tuple or a dataclass that has some."""

    kind: type
    names: tuple[str, ...]  #: Of all the tensors in it, in the order of `named_tensors`.
    fields: dict[str, Any]  #: Those with tensors are outlines too.
    description: str | None  #: What a traced call passes beside an Experts' or Router's tensors.

    @classmethod
    def of(cls, part: object, names: Iterator[str]) -> "Outline":
        if isinstance(part, Tensor):
            return cls(Tensor, (next(names),), {}, None)
        fields = {
            key: cls.of(field, names) if any(named_tensors(field, key)) else field
            for key, field in _fields_of(part).items()
        }
        inner = [field for field in fields.values() if isinstance(field, Outline)]
        packed = getattr(part, "_packed", None)
        return cls(
            tuple if isinstance(part, tuple) else type(part),
            tuple(name for field in inner for name in field.names),
            fields,
            packed and packed.description,
        )

    def build(self, tensors: Mapping[str, Any], *, traced: bool = False) -> Any:
        """The part, with the tensors of those names.

        Args:
            traced: Skips the constructors, which `torch.compile` cannot trace. The result then
                serves only traced calls, whose tensors are checked when the graph runs.
        """
        if self.kind is Tensor:
            return tensors[self.names[0]]
        fields = {
            key: field.build(tensors, traced=traced) if isinstance(field, Outline) else field
            for key, field in self.fields.items()
        }
        if self.kind is tuple:
            return tuple(fields.values())
        if not traced:
            if self.kind is Weight and fields["format"] not in FOUR_BIT:
                fields["format"] = None  # The new data's dtype decides.
            return self.kind(**fields)
        if self.description is not None:
            fields["_packed"] = Packed(self.description, [tensors[name] for name in self.names])
        part: Any = object.__new__(self.kind)
        for key, field in fields.items():
            object.__setattr__(part, key, field)
        return part
