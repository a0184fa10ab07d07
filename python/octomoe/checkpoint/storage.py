"""A checkpoint's matrices, in whatever scheme each is stored, and which tensors were read."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from octomoe._nan_codes import refuse_nan_codes
from octomoe.checkpoint import schemes
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.methods import read_rules
from octomoe.checkpoint.rules import Rule
from octomoe.checkpoint.schemes.floats import FLOATS
from octomoe.checkpoint.schemes.parts import SCALE_KEYS, Parts
from octomoe.checkpoint.shard import printable
from octomoe.weight import Weight

_CODE_KEYS = ("weight_packed", "qweight", "blocks", "weight")

#: What says how a peer would round a matrix's inputs and outputs. Our scales are dynamic.
_ACTIVATION_KEYS = (
    "input_scale",
    "input_scale_ub",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "qscale_act",
    "output_scale",
    "output_zero_point",
)

#: Stands for the routed experts of a layer that the configuration does not single out.
_ANY_EXPERTS = "model.layers.9999.mlp.experts"


class Declared(NamedTuple):
    format: str  #: One of `Weight`'s.
    scales: str  #: "block", "channel" or "tensor". Groups are blocks of one row.


def _names(owner: str, key: str, *, stacked: bool) -> tuple[str, ...]:
    """The names that a matrix's tensor may have, given the `key` that a linear layer has for it."""
    if not stacked or owner.endswith(".weight"):
        return (f"{owner.removesuffix('.weight') if stacked else owner}.{key}",)
    if key == "weight":
        return owner, f"{owner}.weight"
    return f"{owner}_{key.removeprefix('weight_')}", f"{owner}_{key}", f"{owner}.{key}"


class Storage:
    """It reads no tensor until one is asked for, so a folder with only config.json will do."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self._rules = read_rules(files)
        self._read: set[str] = set()

    def has_matrix(self, module: str) -> bool:
        return self._codes(module, stacked=False) is not None

    def has_stacked(self, name: str) -> bool:
        return self._codes(name, stacked=True) is not None

    def tensor(self, name: str) -> Tensor:
        """As it is stored."""
        self._read.add(name)
        return self.files.tensor(name)

    def matrix(self, module: str, rows: int, cols: int) -> Weight:
        """That of a linear layer, such as `...experts.0.up_proj`, as a stack of one."""
        return self._weight(module, None, rows, cols, transposed=False)

    def stacked(self, name: str, expert: int, rows: int, cols: int, *, transposed: bool) -> Weight:
        """One expert of a tensor that has all, such as `...experts.down_proj`, with any bias.

        `transposed` says that the family stores `[experts, cols, rows]`.
        """
        return self._weight(name, expert, rows, cols, transposed=transposed)

    def dense(self, module: str, rows: int, cols: int) -> tuple[Tensor, Tensor | None]:
        """A linear layer's `[rows, cols]` values, in FP32 if they are quantised, and its bias."""
        weight = self.matrix(module, rows, cols)
        values = weight.data if weight.scale is None else weight.dequantize()
        return values[0], None if weight.bias is None else weight.bias[0]

    def refuse_unread(self, prefix: str, unneeded: Callable[[str], bool] = lambda _: False) -> None:
        """Raises if a tensor under `prefix` was not read, unless `unneeded(its whole name)`."""
        names = [n for n in self.files.under(prefix) if n not in self._read and not unneeded(n)]
        if names:
            more = f" and {len(names) - 4} more" if len(names) > 4 else ""
            raise ValueError(
                f"{self.files.name} has {printable(', '.join(names[:4]))}{more}, which octomoe "
                "cannot apply. Leaving out a tensor could change the result."
            )

    def weight_only(self, module: str) -> bool:
        """Whether the checkpoint leaves this module's activations unquantised.

        `module` is a linear layer, a stacked tensor, or a parent such as `...mlp.experts`.
        """
        return self._rules.for_module(module).weight_only

    def declared(self, module: str = _ANY_EXPERTS) -> Declared:
        """What the configuration alone says of a module, by default of the routed experts."""
        rule = self._rules.for_module(module)
        if rule.refusal:
            raise ValueError(printable(rule.refusal))
        return Declared(rule.format, rule.scales)

    def _codes(self, owner: str, *, stacked: bool) -> tuple[str, str] | None:
        """The key and the name of the tensor with a matrix's codes."""
        for key in _CODE_KEYS:
            if name := self.files.first_of(*_names(owner, key, stacked=stacked)):
                return key, name
        return None

    def _weight(
        self, owner: str, expert: int | None, rows: int, cols: int, *, transposed: bool
    ) -> Weight:
        files, stacked = self.files, expert is not None
        usual = _names(owner, "weight", stacked=stacked)[0]
        key, name = self._codes(owner, stacked=stacked) or ("weight", usual)
        shape = files.shape(name)
        # These two have their own order of axes, whatever the family's.
        transposed &= key not in ("blocks", "qweight")

        def find(key: str) -> Tensor | None:
            own = files.first_of(*_names(owner, key, stacked=stacked))
            if own is None:
                return None
            self._read.add(own)
            # All experts may share one scale. Otherwise the first axis is theirs.
            shared = not stacked or set(files.shape(own)) <= {1} or key == "weight_shape"
            if not shared and files.shape(own)[0] != shape[0]:
                raise ValueError(f"{own} has {files.shape(own)[0]} experts, but it has {shape[0]}.")
            tensor = files.tensor(own, None if shared else expert)
            if shared and tensor.numel() == 1 and stacked:
                return tensor.reshape(1)
            return tensor.T if transposed and tensor.dim() == 2 else tensor

        self._read.add(name)
        codes = files.tensor(name, expert)
        with files.blamed_for(name):
            if key == "blocks" and codes.dim() == 3:
                codes = codes.flatten(1)
            codes = codes.T if transposed and codes.dim() == 2 else codes
            scales = () if codes.dtype in FLOATS else map(find, SCALE_KEYS)
            scale = next((scale for scale in scales if scale is not None), None)
            rule = self._rules.for_matrix(owner.removesuffix(".weight"))
            if rule.packing in ("awq", "gptq", "gptq_v2") and key != "qweight":
                rule = Rule()  # Their settings say nothing of a matrix that is stored otherwise.
            weight = schemes.read(Parts(files.name, key, codes, scale, find, rows, cols, rule))
            refuse_nan_codes(weight.data, "it")
            if (bias := find("bias")) is not None:
                weight = dataclasses.replace(weight, bias=bias[None])
        for key in _ACTIVATION_KEYS:
            self._read.update(_names(owner, key, stacked=stacked))
        if rule.packing == "w4afp8":  # It numbers these even where the matrices have names.
            self._read.update(f"{owner.rpartition('.')[0]}.w{n}.input_scale" for n in (1, 2, 3))
        return weight
