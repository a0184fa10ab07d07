"""The layer in plain PyTorch and FP64, written from the documentation and sharing no code with
the library. It checks the reference, and can quantise activations where the a8 kernels do."""

import torch
from torch.nn import functional

FP8 = torch.float8_e4m3fn
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
FOUR_BIT = ("int4", "mxfp4", "nvfp4")


def scale_values(scale):
    if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return ((scale.view(torch.uint8).long() + 1023 - 127) << 52).view(torch.float64)
    return scale.double()


def nibbles(packed, axis):
    return torch.stack([packed & 15, packed >> 4], axis + 1).flatten(axis, axis + 1)


def weight_values(weight, expert, interleaved=False, *, scale_type=torch.float64):
    codes = weight.data[expert]
    codes = (nibbles(codes, 1) if weight.format in FOUR_BIT else codes).double()
    if weight.scale is None:
        return codes
    if weight.format in ("mxfp4", "nvfp4"):
        codes = codes.new_tensor(E2M1 + [-value for value in E2M1])[codes.long()]
    row, col = (torch.arange(size, device=codes.device) for size in codes.shape)
    scale = scale_values(weight.scale[expert]).to(scale_type).double()

    def by_row(grid):
        grid = grid.flatten()
        return grid[row % len(grid) if interleaved else row * len(grid) // len(row)][:, None]

    def spread(grid):
        if not weight.block:
            return by_row(grid)
        rows = grid[(row + weight.offset[0]) // weight.block[0]]
        return rows.gather(1, ((col + weight.offset[1]) // weight.block[1]).expand(len(rows), -1))

    if weight.global_scale is not None:
        return codes * spread(scale) * by_row(weight.global_scale[expert])
    if weight.zero is None:
        return (codes - {"uint8": 128, "int4": 8}.get(weight.format, 0)) * spread(scale)
    zero = weight.zero[expert]
    return (codes - spread(zero if zero.numel() == scale.numel() else nibbles(zero, 0))) * spread(
        scale
    )


def quantize_rows(values, format="fp8"):
    """The codes for weights of that format, and a scale for each row and 128 columns."""
    cols, largest = values.shape[1], 127 if format == "int8" else 448
    blocks = functional.pad(values.float(), (0, -cols % 128)).unflatten(1, (-1, 128))
    scale = (blocks.abs().amax(2) * torch.tensor(1 / largest)).clamp(min=2.0**-126)
    if format in FOUR_BIT:
        exact = blocks.abs().amax(2).double() / largest
        scale = exact.log2().ceil().clamp(min=-126).exp2().float()
    codes = (blocks * (1 / scale[..., None])).clamp(-largest, largest)
    return (codes.round() if format == "int8" else codes.to(FP8)).flatten(1)[:, :cols], scale


def dequantize_rows(codes, scale):
    scale = scale_values(scale).reshape(len(codes) if scale.numel() > 1 else 1, -1)
    if scale.shape[1] > 1:
        scale = scale.repeat_interleave(128, dim=1)[:, : codes.shape[1]]
    return codes.double() * scale


def activate(activation, expert, gate, up):
    alpha, beta, limit = (
        float(value[expert]) if isinstance(value, torch.Tensor) else value
        for value in (activation.alpha, activation.beta, activation.limit)
    )
    limit = torch.inf if limit is None else limit

    def cap(values, size):
        return values if size is None else size * torch.tanh(values / size)

    function = {
        "silu": lambda g: g * torch.sigmoid(alpha * g),
        "gelu": functional.gelu,
        "gelu_tanh": lambda g: functional.gelu(g, approximate="tanh"),
        "relu2": lambda g: cap(g, activation.gate_cap).relu() ** 2,
        "situ": lambda g: cap(g, activation.gate_cap) * torch.sigmoid(g),
    }[activation.kind]
    h = (
        function(gate.clamp(max=limit))
        if activation.clamp == "input"
        else function(gate).clamp(max=limit)
    )
    return h if up is None else h * (cap(up.clamp(-limit, limit), activation.up_cap) + beta)


def local_ids(experts, ids):
    if experts.expert_map is None:
        return torch.where(ids < 0, -1, ids - experts.first_expert)
    known = (ids >= 0) & (ids < len(experts.expert_map))
    return torch.where(known, experts.expert_map[ids.clamp(0, len(experts.expert_map) - 1)], -1)


def h_lead(down):
    """A shard's activations are quantised in the blocks of down's scales, if there are several."""
    follows = down.block and down.block[1] % 128 == 0 and down.scale.shape[2] > 1
    return down.offset[1] % 128 if follows and down.offset[1] % 16 == 0 else 0


def layer(
    experts,
    x,
    ids,
    weights,
    *,
    a8=False,
    in_bf16=False,
    bf16_scales=False,
    x_scale=None,
    scale=1.0,
    weight_on="output",
    combine=True,
    add=None,
    live_tokens=None,
):
    """`in_bf16` rounds x, and each weight whose scale changes along its row, as the CPU's BF16
    kernels do. `bf16_scales` rounds each scale and then each weight, as wgmma's expansion of INT4
    does. That decides some of the codes that a8 gives h."""

    format = experts.down.format

    def rounded(values, lead=0):
        if not a8:
            return values.double()
        codes, scales = quantize_rows(functional.pad(values, (lead, 0)), format)
        return dequantize_rows(codes, scales)[:, lead:]

    def linear(weight, expert, rows, interleaved=False):
        scale_type = torch.bfloat16 if bf16_scales else torch.float64
        values = weight_values(weight, expert, interleaved, scale_type=scale_type)
        if bf16_scales or (in_bf16 and weight.block and weight.scale.shape[2] > 1):
            values = values.bfloat16().double()
        result = rows @ values.T
        return result if weight.bias is None else result + weight.bias[expert]

    if x_scale is not None:
        x = dequantize_rows(x, x_scale)
    if x_scale is None or format != "fp8":
        x = rounded(x)
    x = x.bfloat16().double() if in_bf16 else x
    local = local_ids(experts, ids)
    slots = x.new_zeros(*ids.shape, x.shape[1])
    for expert in local[(local >= 0) & (local < len(experts.down.data))].unique().tolist():
        token, k = torch.where(local == expert)
        on = {"input": 1, "gate_up": 1, "output": 1, weight_on: weights[token, k, None].double()}
        rows = x[token] * on["input"]
        if isinstance(experts.gate_up, tuple):
            gate, up = (linear(weight, expert, rows) * on["gate_up"] for weight in experts.gate_up)
        else:
            both = (
                linear(experts.gate_up, expert, rows, experts.layout == "interleaved")
                * on["gate_up"]
            )
            half = both.shape[1] // 2
            gate, up = {
                "gate_up": (both[:, :half], both[:, half:]),
                "up_gate": (both[:, half:], both[:, :half]),
                "interleaved": (both[:, 0::2], both[:, 1::2]),
                "ungated": (both, None),
            }[experts.layout]
        h = rounded(activate(experts.activation, expert, gate, up), h_lead(experts.down))
        slots[token, k] = linear(experts.down, expert, h) * on["output"] * scale

    result = slots.sum(1) + (0 if add is None else add) if combine else slots
    if live_tokens is not None:
        result[max(int(live_tokens), 0) :] = 0
    return result


def best_first(keys, count):
    return keys.sort(descending=True, stable=True).indices[:, :count]


def routing(router, logits):
    scores = {
        "softmax": lambda z: z.softmax(-1),
        "sigmoid": torch.sigmoid,
        "sqrt_softplus": lambda z: functional.softplus(z).sqrt(),
        "none": lambda z: z,
    }[router.score](logits.double())
    keys = (scores if router.bias is None else scores + router.bias).unflatten(
        1, (router.groups, -1)
    )
    terms = min(2 if router.group_score == "top2" else 1, keys.shape[2])
    kept = best_first(keys.topk(terms).values.sum(2), router.top_groups)
    dropped = torch.ones_like(keys[:, :, 0], dtype=torch.bool).scatter_(1, kept, False)
    ids = best_first(keys.masked_fill(dropped[..., None], -torch.inf).flatten(1), router.top_k)
    weights = scores.gather(1, ids)
    if router.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return ids.int(), weights * router.scale
