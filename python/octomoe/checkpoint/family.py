"""What a row of the table of model families can say. `families.py` has the rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

#: The matrices of an expert: gate, up and down; or gate and up in one, and down; or, in an ungated
#: family, up and down. `{}` stands for the expert's number. Without it, the routed experts are
#: stacked in one tensor.
Form = tuple[str, ...]


class Sizes(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int


class StoredNorm(NamedTuple):
    """An RMS norm, and the names that its gain may have."""

    names: tuple[str, ...]
    eps: float
    eps_key: str = "rms_norm_eps"
    gain_on: str = "output"
    gain_offset: float = 0.0  #: What the stored gain is too small by.
    over_root_size: bool = False  #: The gain is divided by the square root of its length.
    only_if: str | None = None  #: A key of config.json that must be true.


@dataclass(frozen=True)
class Family:
    """In the table its values are transformers' defaults. `read_config` puts a model's own in.

    A tensor's name starts in its block, or with `../` in its layer. The usual names, which
    `blocks.py` lists, are tried too.
    """

    experts: int = 0
    top_k: int = 0
    hidden: int = 0
    intermediate: int = 0
    #: For a field, the keys of config.json that set it. The first that is there counts.
    keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: For a key, the fields that each of its values sets. The first value is the default.
    choices: Mapping[str, Mapping[Any, Mapping[str, Any]]] = field(default_factory=dict)

    # Routing. The first six are `Router`'s.
    score: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    group_score: str = "top2"
    scale: float = 1.0
    selection_bias: bool = False
    select_by_logits: bool = False  #: The selection bias goes on the logits, not the scores.
    logit_scale: float = 1.0
    logit_cap: float = 0.0  #: 0 is none.
    zero_experts: int = 0
    weight_on: str = "output"

    # The experts.
    activation: str = "silu"  #: In transformers' words.
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = 0.0  #: 0 is none.
    clamp: str = "input"
    gate_cap: float = 0.0  #: Only `situ` has the caps, and it must have this one.
    up_cap: float = 0.0  #: 0 is none.
    gated: bool = True
    biased: bool = False  #: The router and every routed expert must have biases.
    interleaved: bool = False  #: Where gate and up are one matrix, gate has its even rows.
    transposed: bool | None = False  #: Stacks are `[experts, cols, rows]`. None: their shapes say.
    latent: int = 0  #: The size of the experts' input, if the tokens are projected to it.

    # The shared expert, whose tensors give its size.
    shared: int | None = None  #: With 0 there may be one, with more there must, with None not.
    shared_limit: float = 0.0
    shared_averaged: bool = False  #: The result is the mean of the routed sum and this.

    # Names.
    block_names: tuple[str, ...] = ()
    router_names: tuple[str, ...] = ()
    selection_bias_names: tuple[str, ...] = ()
    routed_forms: tuple[Form, ...] = ()
    shared_forms: tuple[Form, ...] = ()
    interleaved_names: tuple[str, ...] = ()  #: Interleaved, in a family that otherwise is not.
    latent_names: tuple[str, ...] = ()  #: Of the projections down and up.
    shared_gate_name: str | None = None
    expert_scale_name: str | None = None
    output_bias_name: str | None = None
    norms: Mapping[str, StoredNorm] = field(default_factory=dict)  #: By the fields of `Norms`.

    @property
    def expert_hidden(self) -> int:
        return self.latent or self.hidden
