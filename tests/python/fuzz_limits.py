"""How far each value of a right result may be from the model's, derived from the inputs.

Each rounding is taken for an independent error, and its variance is carried through the layer. The
limit is `DEVIATIONS` standard deviations. It is as large where terms cancel as where they add up,
and about 5% of a row's typical value with BF16 products, and 0.005% with FP32 ones.
"""

import itertools

import torch
from torch.nn import functional

import model
from model import FOUR_BIT

#: A Gaussian passes it once in 10^15 values, and 100,000 cases have 10^10.
DEVIATIONS = 8
#: The root mean square of a rounding's relative error. For FP32 it stands for all those of a sum.
BF16_ROUNDING, FP32_ROUNDING = 0.0017, 2.0**-20
FP32_KERNELS = ("general_fp32", "cpu_portable", "cpu_avx2", "cpu_avx512")
#: With four-bit weights and x of under 32 bits, these may make up to 16 inputs integers under
#: one power of two. Each then has this rounding of the largest, even where its own weight is 0.
INTEGER_KERNELS, INTEGER_ROUNDING = ("cpu_avx2", "cpu_avx512"), 2.0**-12


def linear(weight, expert, rows, variance, rounding, interleaved=False):
    """A product with its bias, and their variance.

    A term's activation, scale and scaled weight may each be rounded, and so may the sum. FP8 tensor
    cores lose less than that, 0.1% in 1,024 columns. Zero points and shared exponents leave a
    little error even beside a weight of 0.
    """
    values = model.weight_values(weight, expert, interleaved)
    squares = values**2
    product, bias = rows @ values.T, 0 if weight.bias is None else weight.bias[expert].double()
    terms = (variance + 3 * (rounding * rows) ** 2) @ (squares + squares.mean() / 100).T
    return product + bias, terms + rounding**2 * (product**2 + bias**2)


def activated(activation, expert, halves, variances, rounding):
    """h and its variance, from the steepest slopes within the limits of gate and up."""

    def at(gate, up=None):
        return model.activate(activation, expert, gate, up)

    h = at(*halves)
    variance = (rounding * h) ** 2
    reaches = [DEVIATIONS * each.sqrt() for each in variances]
    # Along the gate, and then along up from either end of that, where their errors multiply.
    gates = [halves[0] - reaches[0], halves[0] + reaches[0]]
    ends = [at(gate, *halves[1:]) for gate in gates]
    moves = [[end - h for end in ends]]
    if len(halves) == 2:
        corners = itertools.product(zip(gates, ends, strict=True), (-reaches[1], reaches[1]))
        moves.append([at(gate, halves[1] + reach) - end for (gate, end), reach in corners])
    for each in moves:
        variance += (torch.stack(each).abs().amax(0) / DEVIATIONS) ** 2
    return h, variance


def quantized(values, variance, format, lead=0):
    """a8's values, and the variance of a kernel's, whose inputs had that variance.

    An error of the distance to the next boundary moves a code by a whole step. So it is magnified
    by step / distance, up to the deviation of a code that could fall either way.
    """
    cols = values.shape[1]
    values, deviation = (
        functional.pad(each, (lead, -(lead + cols) % 128)).unflatten(1, (-1, 128))
        for each in (values, variance.sqrt())
    )
    codes, scale = model.quantize_rows(values.flatten(1), format)
    size, scale = values.abs(), scale[..., None].double()
    if format not in FOUR_BIT:  # The boundaries move with the block's largest value.
        largest = size.amax(2, keepdim=True)
        growth = (size + DEVIATIONS * deviation).amax(2, keepdim=True) - largest
        drift = growth / DEVIATIONS / largest.clamp(min=1e-300) + 2.0**-23
        deviation = torch.hypot(deviation, size * drift)
    step = scale
    if format != "int8":
        step = scale * (size / scale).clamp(min=2.0**-6).log2().floor().exp2() / 8
    distance = ((size / step).frac() - 0.5).abs().clamp(min=1e-9)  # In steps.
    variance = deviation**2 + torch.minimum(deviation / distance, step / 2) ** 2
    values = codes.double().view_as(values) * scale
    return (each.flatten(1)[:, lead : lead + cols] for each in (values, variance))


def slot_variance(experts, expert, x, x_variance, on, rounding, a8):
    """Of an expert's result for those rows. `on` has the routing weights, where they apply."""
    pair = isinstance(experts.gate_up, tuple)
    inputs = (x * on["input"], x_variance * on["input"] ** 2, rounding)
    products = [
        linear(weight, expert, *inputs, experts.layout == "interleaved")
        for weight in (experts.gate_up if pair else [experts.gate_up])
    ]

    def halves(parts):
        if pair or experts.layout == "ungated":
            return parts
        if experts.layout == "interleaved":
            return parts[0][:, 0::2], parts[0][:, 1::2]
        return parts[0].chunk(2, dim=1)[:: -1 if experts.layout == "up_gate" else 1]

    values = halves([value * on["gate_up"] for value, _ in products])
    variances = halves([variance * on["gate_up"] ** 2 for _, variance in products])
    h, variance = activated(experts.activation, expert, values, variances, rounding)
    if a8:
        h, variance = quantized(h, variance, experts.down.format, model.h_lead(experts.down))
    return linear(experts.down, expert, h, variance, rounding)[1] * on["output"] ** 2


def limits(case, plan):
    """For each value of the result, before it is rounded to the output's type."""
    experts, options, format = case.experts, case.options, case.experts.down.format
    rounding = FP32_ROUNDING if plan.kernel in FP32_KERNELS else BF16_ROUNDING
    first = experts.gate_up if isinstance(experts.gate_up, tuple) else (experts.gate_up,)
    has_four_bits = {format, *(w.format for w in first)} & {*FOUR_BIT}
    if plan.kernel in INTEGER_KERNELS and has_four_bits and case.x.dtype != torch.float32:
        rounding = INTEGER_ROUNDING
    a8, x_scale = plan.precision == "a8", options.get("x_scale")
    x = case.x.double() if x_scale is None else model.dequantize_rows(case.x, x_scale)
    x_variance = torch.zeros_like(x)
    if a8 and (x_scale is None or format != "fp8"):
        x, x_variance = quantized(x, x_variance, format)

    local = model.local_ids(experts, case.ids)
    variance = x.new_zeros(*local.shape, x.shape[1])
    for expert in local[(local >= 0) & (local < len(experts.down.data))].unique().tolist():
        token, k = torch.where(local == expert)
        on = {"input": 1, "gate_up": 1, "output": 1}
        on[options["weight_on"]] = case.weights[token, k, None].double()
        inputs = (x[token], x_variance[token], on, rounding, a8)
        variance[token, k] = slot_variance(experts, expert, *inputs)

    deviation = variance.sqrt()
    if options["combine"]:  # A repeated expert repeats its errors.
        repeats = (local[:, :, None] == local[:, None]).sum(2, keepdim=True)
        deviation = (variance * repeats).sum(1).sqrt()
    result = DEVIATIONS * abs(options["scale"]) * deviation
    if "add" in options:
        result += FP32_ROUNDING * options["add"].abs().double()
    if "live_tokens" in options:
        result[max(int(options["live_tokens"]), 0) :] = 0
    return result


def shares_of_limits(result, expected, limits):
    """Each value's error over its limit, with the rounding to its type. NaN becomes infinite."""
    info = torch.finfo(result.dtype)
    result, expected = (each.double().clamp(info.min, info.max) for each in (result, expected))
    least = max(info.smallest_normal * info.eps, 1e-30)  # Kernels may flush what is smaller.
    rounding = info.eps / 2 * torch.maximum(result.abs(), expected.abs()) + least
    excess = ((result - expected).abs() - rounding).clamp(min=0)
    return torch.where(excess == 0, 0, excess / limits).nan_to_num(torch.inf, torch.inf)
