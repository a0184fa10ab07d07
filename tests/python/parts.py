"""Parts of a random layer, and the calls that whatever joins them must get right."""

import dataclasses

import torch

import model
import octomoe as om
from cases import Case
from octomoe._nests import map_tensors

#: The options of `experts(...)`, and the forms of its inputs, for `vary`.
CALLS = (
    "plain",
    "fp16",
    "fp32 out",
    "fp8",
    "fp8 per token",
    "fp8 per tensor",
    "e8m0 scales",
    "scale and add",
    "weight on input",
    "separate slots",
    "live tokens",
    "odd ids",
    "strided",
)


def some_experts(experts, ids, total, device=None):
    """Those global ids of a whole layer: by first_expert if they are a range, or else by a map."""
    device = device or experts.down.data.device
    part = map_tensors(experts, lambda tensor: tensor[list(ids) or [0]].to(device))
    if isinstance(ids, range):
        return dataclasses.replace(part, first_expert=ids.start, num_experts=total)
    table = torch.full((total,), -1, device=device)
    table[list(ids)] = torch.arange(len(ids), device=device)
    return dataclasses.replace(part, expert_map=table)


def vary(case, call):
    x, ids, weights, options = case.x, case.ids, case.weights, {}
    if call.startswith("fp8") or call == "e8m0 scales":
        x, scales = model.quantize_rows(x)
        options["x_scale"] = {
            "fp8": scales.T.contiguous().T,
            "fp8 per token": scales[:, 0],
            "fp8 per tensor": scales.new_tensor(2.0**-7),
            "e8m0 scales": (scales.log2().round() + 127).to(torch.uint8),
        }[call]
    elif call in ("fp16", "fp32 out"):
        x = x.half() if call == "fp16" else x.float()
    elif call == "scale and add":
        options = {"scale": -2.5, "add": torch.randn_like(x, dtype=torch.float32)}
    elif call == "weight on input":
        options = {"weight_on": "input"}
    elif call == "separate slots":
        options = {"combine": False}
    elif call == "live tokens":
        x, live = x.clone(), len(x) // 2
        x[live:] = torch.nan
        options = {"live_tokens": ids.new_tensor(live), "add": x.clone()}
    elif call == "odd ids":
        ids = ids.long()
        ids[0::3, 0], ids[1::3, 1], ids[2::3, 0] = -1, 2**32 + 1, ids[2::3, 1]
    elif call == "strided":
        x = torch.cat((x, x), 1)[:, : x.shape[1]]
        ids, weights = ids.T.contiguous().T, weights.bfloat16().T.contiguous().T
    return Case(case.experts, x, ids, weights, options)


def call_of(layer, case, **options):
    return layer(case.x, case.ids, case.weights, **case.options | options)


def shard(experts, start, stop):
    """A slice of `intermediate` of experts with a gate, an up and 128 x 128 scales. Every shard has
    down's bias."""
    blocks, offset = slice(start // 128, -(-stop // 128)), start % 128
    first = tuple(
        dataclasses.replace(
            weight,
            data=weight.data[:, start:stop],
            scale=weight.scale[:, blocks],
            bias=weight.bias[:, start:stop],
            offset=(offset, 0),
        )
        for weight in experts.gate_up
    )
    down = experts.down
    data, scale = down.data[..., start:stop], down.scale[..., blocks]
    own = om.Weight(data, scale, block=down.block, bias=down.bias, offset=(0, offset))
    return dataclasses.replace(experts, gate_up=first, down=own)
