"""The layers that the benchmark knows by name."""

from dataclasses import dataclass

from octomoe.weight import FORMATS

SCALES = ("block", "channel", "tensor")
EIGHT_BIT = ("fp8", "int8", "uint8")
GROUP = 32

#: For each weight. INT4 has a BF16 scale for each group, and the four-bit floats a byte.
_BYTES = {
    "bf16": 2,
    "fp16": 2,
    "fp32": 4,
    "int4": 0.5 + 2 / GROUP,
    "mxfp4": 0.5 + 1 / 32,
    "nvfp4": 0.5 + 1 / 16,
}


@dataclass(frozen=True)
class Shape:
    name: str
    experts: int
    local_experts: int
    top_k: int
    hidden: int
    intermediate: int
    scales: str = "block"  #: For the 8-bit formats.
    format: str = "fp8"
    gpt_oss: bool = False  #: Interleaved rows, biases and a clamped SwiGLU.

    def __post_init__(self) -> None:
        limits = {
            "experts": 4096,
            "local_experts": self.experts,
            "top_k": min(self.experts, 64),
            "hidden": 131072,
            "intermediate": 131072,
        }
        for name, most in limits.items():
            if not 1 <= getattr(self, name) <= most:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be from 1 to {most}.")
        if self.scales not in SCALES:
            raise ValueError(f"scales is {self.scales!r}, but must be one of {', '.join(SCALES)}.")
        if self.format not in FORMATS:
            raise ValueError(f"format is {self.format!r}, but must be one of {', '.join(FORMATS)}.")

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.intermediate

    @property
    def expert_bytes(self) -> int:
        return round(self.expert_weights * _BYTES.get(self.format, 1))


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("deepseek-tp8", 256, 256, 8, 7168, 256),
        Shape("deepseek-ep8", 256, 32, 8, 7168, 2048),
        Shape("qwen3-30b", 128, 128, 8, 2048, 768),
        Shape("gpt-oss-120b", 128, 128, 4, 2880, 2880, format="mxfp4", gpt_oss=True),
        Shape("deepseek-v4-flash-tp4", 256, 256, 6, 4096, 512, format="mxfp4"),
        Shape("kimi-k2-tp8-int4", 384, 384, 8, 7168, 256, format="int4"),
        Shape("qwen3-30b-nvfp4", 128, 128, 8, 2048, 768, format="nvfp4"),
        Shape("mixtral-tp2", 8, 8, 2, 4096, 7168, "tensor"),
        Shape("mixtral22-tp2", 8, 8, 2, 6144, 8192, "tensor"),
        Shape("qwen3-235b-tp4", 128, 128, 8, 4096, 384),
        Shape("glm4.5-tp4", 160, 160, 8, 5120, 384, "channel"),
        Shape("kimi-k2-tp8", 384, 384, 8, 7168, 256),
        Shape("qwen3.5-35b", 256, 256, 8, 2048, 512),
        Shape("glm5-tp8", 256, 256, 8, 6144, 256),
        Shape("llama4-scout-tp2", 16, 16, 1, 5120, 4096, "channel"),
    )
}

DEFAULT_SHAPES = {"cuda": tuple(SHAPES)[:7], "cpu": ("qwen3-30b",)}
DEFAULT_TOKENS = {"cuda": (1, 4, 16, 64, 256, 1024, 4096, 16384), "cpu": (1, 16, 64, 512, 2048)}


def named(name: str) -> Shape:
    if name not in SHAPES:
        raise ValueError(f"shape is {name!r}, but must be one of {', '.join(SHAPES)}.")
    return SHAPES[name]
