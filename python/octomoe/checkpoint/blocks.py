"""Finding a checkpoint's MoE blocks, and each one's tensors, by their names."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from octomoe.checkpoint.config import read_config
from octomoe.checkpoint.family import Family, Form
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.storage import Storage
from octomoe.stages import FLOATS

#: The language model's layers, and not those of a vision tower, a talker or a draft model.
_LAYER = re.compile(
    r"((?:(?:model|language_model|backbone|thinker|llm|decoder)\.)*layers\.(\d{1,9}))\.(.+)"
)

# The usual names, which every family may have.
_BLOCKS = ("mlp", "block_sparse_moe", "feed_forward", "ffn")
_ROUTERS = ("gate", "router")
_SELECTION_BIASES = (
    "gate.e_score_correction_bias",
    "e_score_correction_bias",
    "expert_bias",
    "gate.bias",
)
_SHARED = ("shared_experts", "shared_expert", "shared_mlp")
_GATED = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("gate_up_proj", "down_proj"))
_UNGATED = (("up_proj", "down_proj"),)


class Matrix(NamedTuple):
    """One of an expert's matrices."""

    #: A linear layer's module, with `{}` for the expert's number; or a tensor, if `stacked`.
    name: str
    holds: str  #: "gate", "up", "gate_up" or "down".
    rows: int
    cols: int
    stacked: bool = False  #: One tensor has every expert's.
    transposed: bool = False  #: The stack is `[experts, cols, rows]`.
    interleaved: bool = False  #: Of a "gate_up": gate has its even rows, not its first half.


def moe_layers(files: Files) -> dict[int, tuple[str, str]]:
    """Each layer that has a router: the layer's name, and that of the block inside it."""
    family = read_config(files)
    blocks = {
        _joined(block, router): block
        for block in (*family.block_names, *_BLOCKS)
        for router in (*family.router_names, *_ROUTERS)
    }
    found: dict[int, tuple[str, str]] = {}
    for name in files.shards:
        if match := _LAYER.fullmatch(name):
            layer, index, inner = match.groups()
            block = blocks.get(inner, blocks.get(inner.rpartition(".")[0]))
            if block is not None and found.setdefault(int(index), (layer, block)) != (layer, block):
                raise ValueError(
                    f"{files.name} has two MoE blocks for layer {index}: "
                    f"{_joined(*found[int(index)])} and {_joined(layer, block)}."
                )
    return dict(sorted(found.items()))


def find_blocks(storage: Storage) -> list["Block"]:
    return [Block(storage, index, *names) for index, names in moe_layers(storage.files).items()]


class Block:
    """One layer's MoE block. Making one reads no tensor."""

    def __init__(self, storage: Storage, index: int, layer: str, block: str) -> None:
        self.index, self.name = index, _joined(layer, block)
        self.config: Family = read_config(storage.files, index)
        #: The layer's modules in which a name was found. No tensor under them may go unread.
        self.modules: set[str] = set()
        self._storage, self._layer = storage, layer
        routers = (*self.config.router_names, *_ROUTERS)
        present = (name for name in routers if self._has_matrix(self._whole(name)))
        self.router = self.find(next(present, routers[0]))

    def find(self, *names: str) -> str:
        """The whole name of the first of these that is a tensor, or else of the first."""
        wholes = [self._whole(name) for name in names]
        whole = self._storage.files.first_of(*wholes) or wholes[0]
        inner = whole.removeprefix(f"{self._layer}.")
        self.modules.add(f"{self._layer}.{inner.partition('.')[0]}")
        return whole

    def floats(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        """A tensor that must have one of these shapes."""
        tensor = self._storage.tensor(name)
        with self._storage.files.blamed_for(name):
            if tensor.shape not in shapes or tensor.dtype not in FLOATS:
                raise ValueError(
                    f"it is {tensor.dtype} {list(tensor.shape)}, but must be {list(shapes[0])}, "
                    "and not quantised."
                )
        return tensor

    def linear(self, name: str, rows: int, cols: int) -> tuple[Tensor, Tensor | None]:
        """A module's values and its bias. A bare tensor is `[cols, rows]`, as JAX has them."""
        if name in self._storage.files.shards:
            return self.floats(name, (cols, rows)).T.contiguous(), None
        values, bias = self._storage.dense(name, rows, cols)
        return values, None if bias is None else self.floats(f"{name}.bias", (rows,))

    def selection_bias(self) -> str:
        return self.find(*self.config.selection_bias_names, *_SELECTION_BIASES)

    def routed(self) -> tuple[Matrix, ...]:
        """A routed expert's matrices, with down last."""
        config = self.config
        usual = _GATED if config.gated else _UNGATED
        forms = (
            *(_inside("experts.{}", form) for form in usual[:2]),
            _inside("experts", usual[-1]),
            *config.routed_forms,
        )
        names = self._best(forms) or tuple(map(self.find, forms[0]))
        matrices = self._matrices(names, config.expert_hidden, config.intermediate)
        if "{}" in names[0]:
            return matrices
        transposed = config.transposed
        if transposed is None:  # Of gate_up and down, at most one is square.
            transposed = any(self._is_transposed(matrix) for matrix in matrices)
        return tuple(matrix._replace(stacked=True, transposed=transposed) for matrix in matrices)

    def shared(self) -> tuple[Matrix, ...]:
        """The shared expert's matrices, if there is one. Its size is that of its tensors."""
        names = self.shared_names()
        if not names:
            return ()
        size = self._rows(names[0]) // (2 if self.config.gated and len(names) == 2 else 1)
        return self._matrices(names, self.config.hidden, size)

    def shared_names(self) -> Form:
        config = self.config
        if config.shared is None:
            return ()
        usual = _GATED if config.gated else _UNGATED
        forms = (
            *(_inside(name, form) for name in _SHARED for form in usual),
            *config.shared_forms,
        )
        return self._best(forms) or (tuple(map(self.find, forms[0])) if config.shared else ())

    def _whole(self, name: str) -> str:
        return _joined(self._layer if name.startswith("../") else self.name, name.lstrip("./"))

    def _has_matrix(self, name: str) -> bool:
        return self._storage.has_matrix(name) or self._storage.has_stacked(name)

    def _best(self, forms: Iterable[Form]) -> Form:
        """The whole names of the form that is most nearly there, if any is."""

        def fit(form: Form) -> tuple[int, int]:
            present = sum(self._has_matrix(self._whole(name).format(0)) for name in form)
            return present, -len(form)

        best = max(forms, key=fit)
        return tuple(map(self.find, best)) if fit(best)[0] else ()

    def _matrices(self, names: Form, hidden: int, size: int) -> tuple[Matrix, ...]:
        first = [("gate", size), ("up", size)] if len(names) == 3 else [("gate_up", 2 * size)]
        parts = first if self.config.gated else [("up", size)]
        interleaved = self.config.interleaved or names[0].endswith(self.config.interleaved_names)
        return (
            *(
                Matrix(name, *part, hidden, interleaved=interleaved)
                for name, part in zip(names[:-1], parts, strict=True)
            ),
            Matrix(names[-1], "down", hidden, size),
        )

    def _is_transposed(self, matrix: Matrix) -> bool:
        files = self._storage.files
        return (
            matrix.rows != matrix.cols
            and matrix.name in files.shards
            and files.shape(matrix.name)[1:] == (matrix.cols, matrix.rows)
        )

    def _rows(self, module: str) -> int:
        """A linear layer's outputs. A bare tensor, and GPTQ's and AWQ's scales, have them last."""
        files = self._storage.files
        first = files.first_of(f"{module}.weight", f"{module}.weight_packed")
        name = first or files.first_of(module, f"{module}.scales") or f"{module}.weight"
        shape = files.shape(name)
        if len(shape) != 2:
            raise ValueError(
                f"{files.name}, {name}: it has shape {list(shape)}, but must have 2 axes."
            )
        return shape[0 if first else 1]


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _inside(module: str, form: Form) -> Form:
    return tuple(f"{module}.{name}" for name in form)
