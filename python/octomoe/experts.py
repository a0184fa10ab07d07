"""The expert computation, and the whole layer."""

import copy
import itertools
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.autograd.graph import increment_version

from octomoe import _arguments as arguments
from octomoe import _native, _ops, _tuning
from octomoe._autograd import forbid_backward
from octomoe._call import FP8, Given, Options, top_k_of, usual_spec
from octomoe._nests import node
from octomoe._origin import Origin
from octomoe.activation import KINDS, Activation
from octomoe.router import Router
from octomoe.weight import Weight, check_stacked_halves

LAYOUTS = ("gate_up", "up_gate", "interleaved", "ungated")
PRECISIONS = ("auto", "a16", "a8", "fast")


@dataclass(frozen=True)
class Plan:
    """What a call will run."""

    kernel: str
    precision: str
    workspace_bytes: int
    chunk_tokens: int
    reason: str
    choices: tuple[str, ...] = ()  #: Those of a tuning file that are true, whether tuned or not.

    def __str__(self) -> str:
        return (
            f"kernel     {self.kernel} ({self.reason})\n"
            f"choices    {', '.join(self.choices) or 'none'}\n"
            f"precision  {self.precision}\n"
            f"workspace  {self.workspace_bytes:,} bytes\n"
            f"chunk      {self.chunk_tokens:,} tokens"
        )


def _as_weight(name: str, value: object) -> Weight:
    if isinstance(value, Weight):
        return value
    if not isinstance(value, torch.Tensor):
        expected = "one Weight for all the experts; stack separate experts once, at loading"
        raise arguments.wrong_type("Experts", name, value, expected)
    try:
        return Weight(value)
    except (TypeError, ValueError) as error:
        arguments.rename(error, "Experts", lambda field: f"{name}.{field}")
        raise


@node
@dataclass(frozen=True, eq=False, init=False)
class Experts:
    """The experts that this rank holds. Their tensors are read at each call, never copied.

    Args:
        gate_up: `[experts, 2 * intermediate, hidden]`, or a pair `(gate, up)`.
        down: `[experts, hidden, intermediate]`.
        layout: The order of `gate_up`'s rows: `"gate_up"`, `"up_gate"`, `"interleaved"` (gate on
            even rows) or `"ungated"` (`[experts, intermediate, hidden]`).
        activation: An `Activation`, or its kind.
        precision: `"a16"` never quantises activations, `"a8"` does so before both GEMMs, and
            `"fast"` picks the faster. So does `"auto"`, but for four-bit weights it is `"a16"`.
        first_expert: The global id of the first expert held.
        num_experts: The experts over all ranks; a planning hint.
        expert_map: Global id to local, -1 if absent; in place of `first_expert`.
        batch_invariant: A token's bits then do not depend on the rest of its batch.
        max_sms: Leaves the GPU's other multiprocessors free.
        origin: Set by `load`: which part of which layer these are.
    """

    gate_up: Weight | tuple[Weight, Weight]
    down: Weight
    layout: str
    activation: Activation
    precision: str
    first_expert: int
    num_experts: int | None
    expert_map: torch.Tensor | None
    batch_invariant: bool
    max_sms: int | None
    origin: Origin | None
    # Each object has its own. So declared, they are no fields.
    _spec: ClassVar[arguments.Spec]
    _kept: ClassVar[_native.Experts]
    _packed: ClassVar[_ops.Packed]

    def __init__(
        self,
        gate_up: Weight | torch.Tensor | tuple[Weight | torch.Tensor, Weight | torch.Tensor],
        down: Weight | torch.Tensor,
        *,
        layout: str = "gate_up",
        activation: str | Activation = "silu",
        precision: str = "auto",
        first_expert: int = 0,
        num_experts: int | None = None,
        expert_map: torch.Tensor | None = None,
        batch_invariant: bool = False,
        max_sms: int | None = None,
        origin: Origin | None = None,
    ) -> None:
        first: Weight | tuple[Weight, Weight]
        if isinstance(gate_up, tuple | list) and len(gate_up) == 2:
            first = (_as_weight("gate", gate_up[0]), _as_weight("up", gate_up[1]))
        else:
            first = _as_weight("gate_up", gate_up)
        if not isinstance(activation, Activation):
            activation = Activation(
                KINDS[arguments.choice("Experts", "activation", activation, KINDS)]
            )
        vars(self).update(
            gate_up=first,
            down=_as_weight("down", down),
            layout=layout,
            activation=activation,
            precision=precision,
            first_expert=first_expert,
            num_experts=num_experts,
            expert_map=expert_map,
            batch_invariant=batch_invariant,
            max_sms=max_sms,
        )
        if origin is not None:
            arguments.instance("Experts", "origin", origin, Origin)
        # Weights that were cut again are no longer the part that it describes.
        is_that_part = origin is not None and origin.stop - origin.start == self.down.shape[2]
        vars(self)["origin"] = origin if is_that_part else None
        self._describe(self._untuned_spec())
        if isinstance(first, Weight) and layout in ("gate_up", "up_gate"):
            check_stacked_halves(first)
        if self.down.data.is_cuda and (folder := _tuning.folder()):
            self._set_tuning(_tuning.load(folder / self._tuning_key().file_name()))

    def _tuning_key(self) -> _tuning.Key:
        held, hidden, intermediate = self.down.shape
        total = self.num_experts or self.first_expert + held
        return _tuning.Key(
            total if self.expert_map is None else len(self.expert_map),
            held,
            hidden,
            intermediate,
            str(self.down.format),
            torch.cuda.get_device_name(self.down.data.device),
        )

    def _set_tuning(self, entries: tuple[_tuning.Entry, ...]) -> None:
        self._describe((*self._spec[:-1], tuple(map(tuple, entries))))

    def _describe(self, spec: arguments.Spec) -> None:
        kept = _native.Experts(spec)
        kept.check()
        vars(self).update(_spec=spec, _kept=kept, _packed=_ops.pack(spec))

    def _with_tuning(self, *entries: _tuning.Entry) -> "Experts":
        """The same layer with these entries alone."""
        tuned = copy.copy(self)
        tuned._set_tuning(entries)
        return tuned

    def _untuned_spec(self) -> arguments.Spec:
        gate, up = self.gate_up if isinstance(self.gate_up, tuple) else (self.gate_up, None)
        return (
            gate._spec(),
            None if up is None else up._spec(),
            self.down._spec(),
            arguments.choice("Experts", "layout", self.layout, LAYOUTS),
            *self.activation._spec(),
            arguments.choice("Experts", "precision", self.precision, PRECISIONS),
            arguments.integer("Experts", "first_expert", self.first_expert),
            arguments.optional_integer("Experts", "num_experts", self.num_experts),
            self.expert_map,
            arguments.flag("Experts", "batch_invariant", self.batch_invariant),
            arguments.optional_integer("Experts", "max_sms", self.max_sms),
            (),  # The tuning.
        )

    def __call__(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        *,
        x_scale: torch.Tensor | float | None = None,
        scale: float = 1.0,
        weight_on: str = "output",
        combine: bool = True,
        add: torch.Tensor | None = None,
        live_tokens: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Each token's weighted sum over its experts, `[..., hidden]`.

        Args:
            x: `[..., hidden]`; BF16, FP16, FP32, or FP8 with `x_scale`.
            ids: `[..., top_k]`, int32 or int64. An id that is not held here adds nothing.
            weights: `[..., top_k]`, any float type.
            x_scale: A scalar, `[tokens]` or `[tokens, ceil(hidden / 128)]`.
            scale: Multiplies the sum.
            weight_on: Where the weights apply: `"output"`, `"input"`, or `"gate_up"` (after the
                first GEMM and its bias).
            combine: When False, the result is `[..., top_k, hidden]`, with zeros in skipped slots.
            add: `[..., hidden]`, added unscaled before the one final rounding.
            live_tokens: An int32 scalar on the device. Later rows cost nothing and come out zero.
            out: Receives the result, and may be `x` or `add`. By default the result has `x`'s
                dtype, or BF16 for FP8.
            workspace: At least `workspace_bytes(tokens, top_k)` bytes, of any content.
        """
        options = (x_scale, scale, weight_on, combine, add, live_tokens, None, None)
        return self._run(None, (x, ids, weights), options, out, workspace)

    def grouped(
        self,
        x: torch.Tensor,
        starts: torch.Tensor | None,
        counts: torch.Tensor,
        *,
        x_scale: torch.Tensor | float | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The unweighted result of each row that an expert claims. Other rows stay unwritten.

        Args:
            x: `[rows, hidden]`. With `starts=None`, it and `x_scale` are `[experts, capacity, ...]`
                with their own strides, and each expert's rows start at its first.
            starts: `[experts]`, int32 or int64, on the device.
            counts: The same. Local expert `e` claims `counts[e]` rows from `starts[e]` on.
            workspace: At least `workspace_bytes(rows, 1)` bytes, counting every row of `x`.
        """
        arguments.tensor("grouped", "x", x)
        options = Options(x_scale, 1.0, "output", True, None, None)
        result = options.result("grouped", x, 1, out)
        tensors = (x, starts, counts, options.spec("grouped", x)[0], result)
        if torch.compiler.is_compiling():
            with torch.no_grad():
                torch.ops.octomoe.grouped(*self._packed, *tensors, _checked("grouped", workspace))
        else:
            _native.grouped(self._kept, tensors, workspace)
            if out is not None:
                increment_version(out)
        return forbid_backward(result, (x, *self._packed.tensors))

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        """Enough for any call of up to `tokens` tokens, whatever its dtypes and options."""
        return _native.workspace_bytes(self._kept, *_batch_size("workspace_bytes", tokens, top_k))

    def explain(self, tokens: int, top_k: int) -> Plan:
        """The plan for a batch of that size."""
        size = _batch_size("explain", tokens, top_k)
        kernel, precision, workspace_bytes, chunk_tokens, reason, chosen = _native.explain(
            self._kept, *size
        )
        choices = tuple(itertools.compress(_tuning.CHOICES, chosen))
        return Plan(kernel, PRECISIONS[precision], workspace_bytes, chunk_tokens, reason, choices)

    def _run(
        self,
        router: Router | None,
        inputs: tuple[torch.Tensor, ...],
        options: Given,
        out: torch.Tensor | None,
        workspace: torch.Tensor | None,
    ) -> torch.Tensor:
        call = "experts" if router is None else "moe"
        x = inputs[0]
        spec = usual_spec(options)
        if spec and type(out) is torch.Tensor and not out.requires_grad:
            result = out
        elif spec and out is None and _is_like_its_result(x):
            result = torch.empty_like(x)
        else:
            named = Options(*options)
            spec = named.spec(call, arguments.tensor(call, "x", x))
            top_k = top_k_of(call, inputs[1]) if router is None else router.top_k
            result = named.result(call, x, top_k, out)
        if torch.compiler.is_compiling():
            rule = _ops.NO_ROUTER if router is None else router._packed
            given = (list(inputs), *spec, result, _checked(call, workspace))
            with torch.no_grad():
                torch.ops.octomoe.run(*self._packed, *rule, *given)
        else:
            _native.run(
                self._kept,
                None if router is None else router._spec,
                (*inputs, result),
                spec,
                workspace,
            )
            if out is not None:
                increment_version(out)
        if not torch.is_grad_enabled():
            return result
        return forbid_backward(result, (*inputs, options[4], *self._packed.tensors))


def _is_like_its_result(x: object) -> bool:
    return type(x) is torch.Tensor and x.is_contiguous() and x.dtype != FP8


def _checked(call: str, workspace: torch.Tensor | None) -> torch.Tensor | None:
    return None if workspace is None else arguments.tensor(call, "workspace", workspace)


def _batch_size(method: str, tokens: int, top_k: int) -> tuple[int, int]:
    call = f"Experts.{method}"
    return arguments.integer(call, "tokens", tokens), arguments.integer(call, "top_k", top_k)


def moe(
    x: torch.Tensor,
    logits: torch.Tensor,
    router: Router,
    experts: Experts,
    *,
    x_scale: torch.Tensor | float | None = None,
    scale: float = 1.0,
    weight_on: str = "output",
    combine: bool = True,
    add: torch.Tensor | None = None,
    live_tokens: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    ids_out: torch.Tensor | None = None,
    padding: torch.Tensor | None = None,
) -> torch.Tensor:
    """`experts(x, *router(logits))` in one call, with the same options and the same bits.

    `ids_out` (`[..., top_k]`, int32 or int64) also receives the chosen ids. Where `padding`
    (`[tokens]`, bool) is true, they are -1, so the token reads no expert.
    """
    arguments.instance("moe", "router", router, Router)
    arguments.instance("moe", "experts", experts, Experts)
    options = (x_scale, scale, weight_on, combine, add, live_tokens, ids_out, padding)
    return experts._run(router, (x, logits), options, out, workspace)
