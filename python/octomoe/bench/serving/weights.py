"""Random values for a model's parameters, as large as a trained model's, in any weight format.

An engine's own dummy weights are so small that every token takes the same experts.
"""

import math
import zlib

import torch
from torch import Tensor

_DEVIATION = 0.02

#: Random attention averages over the context. Only large embeddings keep tokens apart through it.
_EMBEDDING_DEVIATION = 4.0

#: The deviation of the codes that are drawn. Packed ones are random bytes, taken as four-bit.
_CODES = {torch.float8_e4m3fn: 64.0, torch.int8: 32.0, torch.uint8: 4.0, torch.int32: 4.0}
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_STEP = 1 << 26


@torch.no_grad()
def randomise(model: torch.nn.Module, device: torch.device) -> None:
    """Fills the matrices, their scales, zero points and biases, and the norms.

    A parameter's values follow from its name, so each back end gets the same model. They are
    drawn on `device`, wherever it lies.
    """
    for path, module in model.named_modules():
        parameters = dict(module.named_parameters(recurse=False))
        largest = max(parameters.values(), key=torch.numel, default=torch.empty(0))
        scale = 2.0 ** round(math.log2(_DEVIATION / _CODES.get(largest.dtype, 1)))
        for name, parameter in parameters.items():
            values = parameter.data.to(device)
            _fill(f"{path}.{name}", name, values, scale)
            parameter.data.copy_(values)


def _fill(path: str, name: str, tensor: Tensor, scale: float) -> None:
    if name.endswith(("global_scale", "scale_2")):  # NVFP4's, which may multiply or divide.
        tensor.fill_(1)
    elif "weight_scale" in name or name.endswith("scales"):
        if tensor.dtype in _E8M0:
            tensor.view(torch.uint8).fill_(127 + round(math.log2(scale)))
        else:
            tensor.fill_(scale)
    elif "input_scale" in name:
        tensor.fill_(2**-5)
    elif "zero" in name:
        tensor.view(torch.uint8).fill_(0x88)
    elif "bias" in name:
        tensor.zero_()
    elif "norm" in path:
        tensor.fill_(1)
    elif "weight" in name and "shape" not in name and tensor.dim() > 1:
        _draw(tensor, path)


def _draw(tensor: Tensor, path: str) -> None:
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(path.encode()))
    if tensor.dtype in (torch.uint8, torch.int32):
        tensor.view(torch.uint8).random_(0, 256, generator=generator)
        return
    deviation = _EMBEDDING_DEVIATION if "embed" in path else _CODES.get(tensor.dtype, _DEVIATION)
    for part in tensor.split(max(1, _STEP // tensor[0].numel())):
        values = torch.randn(part.shape, generator=generator, device=part.device)
        part.copy_(values.clamp_(-3.9, 3.9).mul_(deviation))
