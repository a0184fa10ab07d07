"""The tensors inside a Weight, an Experts, a Router or a tuple, which are PyTorch's pytrees."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import Tensor
from torch.utils import _pytree as pytree

T = TypeVar("T")


def node(kind: type[T]) -> type[T]:
    """Decorates a dataclass whose fields may hold tensors."""
    pytree.register_dataclass(kind)
    return kind


def named_tensors(nest: object, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each with the path to it, as in `experts_gate_up_0_scale`."""
    for path, leaf in pytree.tree_leaves_with_path(nest):
        if isinstance(leaf, Tensor):
            yield "_".join([name, *(str(key).strip(".[]'") for key in path)]), leaf


def map_tensors(nest: T, change: Callable[[Tensor], Tensor]) -> T:
    """The same, with change(tensor) in place of each."""
    changed: T = pytree.tree_map_only(Tensor, change, nest)
    return changed
