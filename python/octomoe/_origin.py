"""Which part of which layer some experts are, so that parts that do not fit can be refused."""

import zlib
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Origin:
    """Where `load` cut an `Experts` from."""

    module: str  #: Its name in the checkpoint.
    checksum: int  #: Of the block's router matrix, which tells checkpoints apart on any machine.
    start: int  #: Of the slice of `intermediate` that is held.
    stop: int
    intermediate: int  #: The whole layer's.

    @classmethod
    def of(cls, module: str, router: torch.Tensor, part: slice, intermediate: int) -> "Origin":
        checksum = zlib.crc32(router[0].float().cpu().contiguous().numpy().tobytes())
        return cls(module, checksum, *part.indices(intermediate)[:2], intermediate)

    @property
    def layer(self) -> str:
        return f"{self.module} (router checksum {self.checksum:08x})"

    @property
    def columns(self) -> str:
        return f"intermediate[{self.start}:{self.stop}] of {self.intermediate}"
