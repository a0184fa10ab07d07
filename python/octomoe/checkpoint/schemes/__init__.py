"""A reader for each storage scheme, which recognises a matrix from its own tensors."""

from octomoe.checkpoint.schemes import awq, bytewise, floats, fp4, gptq, packed, signed_int4
from octomoe.checkpoint.schemes.parts import Parts, described
from octomoe.weight import Weight

#: Each returns None for a matrix that is not its own. The more particular come first.
_READERS = (floats, awq, gptq, packed, signed_int4, fp4, bytewise)


def read(parts: Parts) -> Weight:
    """The matrix as a stack of one."""
    if parts.rule.refusal and parts.codes.dtype not in floats.FLOATS:
        raise ValueError(parts.rule.refusal)
    weight: Weight | None = next(filter(None, (scheme.read(parts) for scheme in _READERS)), None)
    if weight is None:
        scales = (
            "no tensor for scales" if parts.scale is None else f"{described(parts.scale)} scales"
        )
        raise ValueError(f"it is {described(parts.codes)} with {scales}, which is no known scheme.")
    if weight.shape[1:] != (parts.rows, parts.cols):
        raise ValueError(
            f"it is a matrix of {list(weight.shape[1:])}, but the configuration needs "
            f"{[parts.rows, parts.cols]}."
        )
    return weight
