"""Draws a layer and a call from a number. They are made on the CPU, so any machine gets the same.

Most layers are *tidy*: aligned and scaled as the GPU's fast kernels need. The rest take any size,
stride and block, and so reach the general kernels.
"""

import dataclasses
import random

import torch

import model
import octomoe as om
from cases import A8_FORMATS, FLOATS, Case, random_weight
from model import FOUR_BIT, FP8
from octomoe._tuning import CHOICES, Entry
from octomoe.activation import CLAMPS, KINDS
from octomoe.experts import LAYOUTS
from octomoe.weight import FIXED_SCALES, FORMATS

VALUE_DTYPES = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)
SCALE_DTYPES = (*VALUE_DTYPES, torch.float32, torch.uint8, torch.float8_e8m0fnu)
TILE_ROWS = (4, 8, 12, 16, 20, 32, 48, 64, 80, 96, 128, 256)


def placed(tensor, lead=0, padding=0, transposed=False):
    """A copy that starts `lead` elements into its memory, with NaN's bytes all round its rows."""
    if transposed:
        return placed(tensor.transpose(0, -1), lead, padding).transpose(0, -1)
    *outer, cols = tensor.shape
    size = lead + tensor.numel() // cols * (cols + padding)
    memory = torch.full((size * tensor.element_size(),), 0xFF, dtype=torch.uint8)
    return memory.view(tensor.dtype)[lead:].view(*outer, -1)[..., :cols].copy_(tensor)


def memory_of(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def copied(value, device):
    """Copies each tensor in it with all of its memory, which keeps its strides and alignment."""
    if isinstance(value, torch.Tensor):
        memory = memory_of(value).to(device, copy=True).view(value.dtype)
        return memory.as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, dict):
        return {name: copied(item, device) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(copied(item, device) for item in value)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        fields = {name: getattr(value, name) for name in names}
        return dataclasses.replace(value, **copied(fields, device))
    return value


class Draw:
    """`case` is the call. With a `router`, its ids and weights are to come from `logits`."""

    def __init__(self, number, a8):
        torch.manual_seed(number)
        self.random, self.notes = random.Random(number), {}
        self.precision = "a8" if a8 else self.pick("precision", "a16", "a16", "auto", "fast")
        self.tidy = self.chance("tidy", 0.7)
        self.formats = self._formats()
        self.tokens, self.held, self.top_k, self.hidden, self.intermediate = self._sizes()
        self.total = self.held + self.pick("absent_experts", 0, 0, 0, 1, self.held, 100)
        experts = self._experts()
        x, x_options = self._x()
        ids, weights = self._ids()
        self.case = Case(experts, x, ids, weights, x_options | self._options())
        self.router, self.logits, self.padding = self._router()
        self.out = self._out()
        self.tuning = self._tuning()
        self._poison_what_is_unused()

    def __str__(self):
        return ", ".join(f"{name}={value}" for name, value in self.notes.items())

    def note(self, name, value):
        self.notes[name] = value
        return value

    def pick(self, name, *choices):
        return self.note(name, self.random.choice(choices))

    def chance(self, name, probability):
        return self.note(name, self.random.random() < probability)

    def place(self, name, tensor, *, aligned=False, any_strides=False):
        if tensor is None:
            return None
        lead = padding = transposed = 0
        if self.random.random() < 0.3:
            steps = (0, 16, 128) if aligned else (0, 1, 2, 3, 8, 16)
            lead, padding = self.random.choices(steps, k=2)
            transposed = any_strides and self.random.random() < 0.5
            self.note(f"{name}.placed", (lead, padding, transposed))
        return placed(tensor, lead, padding, transposed)

    def _formats(self):
        """Of gate, up and down."""
        pool = A8_FORMATS if self.precision == "a8" else (*FORMATS, "fp8", "fp8", *FOUR_BIT)
        mixed = self.precision != "a8" and self.random.random() < 0.1
        formats = self.random.choices(pool, k=3) if mixed else [self.random.choice(pool)] * 3
        return self.note("formats", formats)

    def _sizes(self):
        choice, randint = self.random.choice, self.random.randint
        unit = 2 if set(self.formats) & set(FOUR_BIT) else 1
        unit = 16 * unit if self.tidy else unit

        def width():
            edge = 128 * choice((1, 1, 2, 2, 3, 4, 5, 8, 12, 16, 24)) + unit * choice((-1, 0, 0, 1))
            return choice(
                (edge, edge, unit * randint(1, 160 // unit), unit * randint(1, 999 // unit))
            )

        def tokens():
            edge = choice(TILE_ROWS) + randint(-1, 1)
            return choice((1, randint(2, 16), edge, edge, randint(17, 600), randint(600, 5000)))

        def seconds(tokens, held, top_k, hidden, intermediate):
            """About what the oracle takes."""
            slots, matrix = tokens * top_k, hidden * intermediate
            weights = held * matrix * 2e-8 + min(held, slots) * (1.5e-3 + matrix * 8e-8)
            return weights + slots * (intermediate * 1.5e-7 + hidden * 5e-8 + matrix * 6e-10)

        draws = (
            tokens,
            lambda: choice((1, 2, 3, 4, 6, 8, randint(1, 20), 32, randint(20, 300))),
            lambda: choice((1, 1, 2, 2, 4, 6, 8, randint(1, 12), randint(1, 64))),
            width,
            width,
        )
        sizes, budget = [draw() for draw in draws], choice((*[0.03] * 12, *[0.15] * 4, 1.0))
        while seconds(*sizes) > budget:
            (index,) = self.random.choices(range(5), weights=(1, 4, 4, 4, 4))
            sizes[index] = draws[index]()
        names = ("tokens", "experts", "top_k", "hidden", "intermediate")
        return [self.note(name, size) for name, size in zip(names, sizes, strict=True)]

    def _scheme(self, format):
        """random_weight's options."""
        choice = self.random.choice
        scheme = {"format": format, "bias": self.random.random() < 0.3}
        if format in FLOATS:
            return scheme
        if format in FIXED_SCALES:
            return scheme | {"scales": FIXED_SCALES[format][0]}
        groups = [(1, 32), (1, 64), (1, 128), (1, 128), (1, 96), (1, 256), "channel"]
        blocks = [*[(128, 128)] * 5, (64, 128), (64, 256), (32, 32), "channel", "tensor", "tensor"]
        odd = [(self.random.randint(1, 70), 2 * self.random.randint(1, 70)) for _ in range(8)]
        odd += [] if format == "int4" else [(1, 1), (5, 7), (128, 33)]
        usual = groups if format == "int4" else groups + blocks * 2
        scales = choice(usual if self.tidy else groups + blocks + odd)
        zero = choice((None, "each")) if format in ("uint8", "int4") else None
        return scheme | {"scales": scales, "scale_dtype": choice(SCALE_DTYPES), "zero": zero}

    def _weight(self, name, scheme, rows, cols, offset, *, stacked=False):
        """`offset` is where it starts in a larger matrix."""
        scheme, scales = dict(scheme), scheme.get("scales")
        coin = self.random.random() < 0.5
        if isinstance(scales, tuple):
            scheme["offset"] = (offset[0] % scales[0], offset[1] % scales[1])
        if coin and stacked and (scales == "tensor" or scheme["format"] == "nvfp4"):
            scheme["scales"] = "halves"
        by_row = scales == "channel" or (isinstance(scales, tuple) and scales[0] == 1)
        if self.packs_zeros and scheme["format"] == "int4" and by_row and rows % 2 == 0:
            scheme["zero"] = scheme["zero"] and "packed"
        weight = random_weight(self.held, rows, cols, "cpu", **self.note(name, scheme))
        # A tidy layer's gate and up need scales of one layout.
        loose = {"any_strides": True}
        as_made = self.tidy and name in ("gate", "up")
        scale, zero = (
            part if as_made else self.place(f"{name}.{label}", part, **loose)
            for label, part in (("scale", weight.scale), ("zero", weight.zero))
        )
        bias = None if weight.bias is None else weight.bias.to(self.random.choice(VALUE_DTYPES))
        return dataclasses.replace(
            weight,
            data=self.place(f"{name}.data", weight.data, aligned=self.tidy),
            scale=scale,
            zero=zero,
            bias=self.place(f"{name}.bias", bias, **loose),
        )

    def _activation(self, gated):
        kind = self.pick("activation", "silu", "silu", *KINDS)
        options = {}

        def number(name, least, most):
            if self.random.random() < 0.3:
                self.note(name, "per expert")
                values = least + (most - least) * torch.rand(self.held)
                options[name] = values.to(self.random.choice(VALUE_DTYPES))
            else:
                options[name] = self.note(name, self.random.randint(8 * least, 8 * most) / 8)

        for name, least, most in (("alpha", 1, 2), ("beta", -1, 1), ("limit", 1, 3)):
            if self.random.random() < 0.2:
                number(name, least, most)
        if "limit" in options:
            options["clamp"] = self.pick("clamp", *CLAMPS)
        if kind in ("situ", "relu2"):
            options["gate_cap"] = self.pick("gate_cap", 0.75, 4.0, 2.0 if kind == "situ" else None)
        if kind == "situ" and gated:
            options["up_cap"] = self.pick("up_cap", None, 1.5, 25.0)
        return om.Activation(kind, **options)

    def _subset(self):
        if self.chance("expert_map", 0.2):
            absent = self.random.choices((-1, -1, -7, self.held), k=self.total - self.held)
            local = self.random.sample([*range(self.held), *absent], self.total)
            dtype = self.random.choice((torch.int32, torch.int64))
            return {"expert_map": self.place("expert_map", torch.tensor(local, dtype=dtype))}
        first = self.note("first_expert", self.random.randint(0, self.total - self.held))
        return {"first_expert": first, "num_experts": self.pick("num_experts", None, self.total)}

    def _experts(self):
        hidden, intermediate = self.hidden, self.intermediate
        layout = self.pick("layout", "gate_up", "pair", *LAYOUTS)
        schemes = [self._scheme(format) for format in self.formats]
        if len(set(self.formats)) == 1 and self.random.random() < (0.9 if self.tidy else 0.5):
            schemes = schemes[:1] * 3
        self.packs_zeros = self.random.random() < 0.5
        unit = 32 if self.tidy else 2
        shard = unit * self.random.randint(1, 128) if self.random.random() < 0.3 else 0
        side = 0 if self.tidy else self.random.choice((0, 0, 2 * self.random.randint(1, 64)))
        if layout == "pair":
            first = tuple(
                self._weight(name, scheme, intermediate, hidden, (shard, side))
                for name, scheme in zip(("gate", "up"), schemes, strict=False)
            )
        else:
            parts = 1 if layout == "ungated" else 2
            offset = (parts * shard if layout in ("interleaved", "ungated") else 0, side)
            shape = (parts * intermediate, hidden)
            first = self._weight("gate_up", schemes[0], *shape, offset, stacked=parts == 2)
        return om.Experts(
            first,
            self._weight("down", schemes[2], hidden, intermediate, (side, shard)),
            layout="gate_up" if layout == "pair" else layout,
            activation=self._activation(layout != "ungated"),
            precision=self.precision,
            batch_invariant=self.chance("batch_invariant", 0.12),
            max_sms=self.pick("max_sms", *[None] * 12, 1, 2, 3, 17, 131),
            **self._subset(),
        )

    def _x(self):
        """Some tokens have a few large columns, often the last, so that no column can hide."""
        x = torch.randn(self.tokens, self.hidden)
        peaks = torch.rand_like(x) < 2 / self.hidden
        peaks[:, -1] = torch.rand(self.tokens) < 0.5
        peaked = x * torch.where(peaks, (self.hidden / 3) ** 0.5, self.pick("floor", 0, 0.1))
        x = torch.where(torch.rand(self.tokens, 1) < 0.3, peaked, x)
        x *= 2 ** (2 * torch.rand(self.tokens, 1) - 1.5)
        dtype = self.pick("x", torch.bfloat16, FP8, *VALUE_DTYPES)
        if dtype != FP8:
            return self.place("x", x.to(dtype)), {}
        per = self.pick("x_scale", "block", "block", "token", "tensor")
        if per == "block":
            codes, scale = model.quantize_rows(x, self.random.choice(("fp8", "mxfp4")))
        else:
            codes = (16 * x).clamp(-448, 448).to(FP8)
            scale = (torch.rand(self.tokens if per == "token" else 1) + 1) / 24
        scale = scale.to(self.random.choice((torch.float32, torch.bfloat16)))
        return self.place("x", codes), {"x_scale": self.place("x_scale", scale, any_strides=True)}

    def _ids(self):
        shape = (self.tokens, self.top_k)
        routing = self.pick("routing", "distinct", "distinct", "repeated", "skewed", "hot", "edges")
        if routing == "distinct" and self.top_k <= self.total:
            ids = torch.rand(self.tokens, self.total).topk(self.top_k).indices
        elif routing == "skewed":  # Which leaves some experts empty.
            ids = torch.multinomial(torch.rand(self.total) ** 12 + 1e-9, shape[0] * shape[1], True)
        elif routing == "hot":
            ids = torch.randint(self.total, (self.top_k,)).repeat(self.tokens)
        elif routing == "edges":  # Row counts on either side of a tile's.
            counts = [
                self.random.choice(TILE_ROWS) + self.random.randint(-1, 1) for _ in range(400)
            ]
            ids = torch.repeat_interleave(torch.tensor(counts))
            ids = ids.where(ids < self.total, -1)[torch.randperm(shape[0] * shape[1]) % len(ids)]
        else:
            ids = torch.randint(self.total, shape)
        dtype = self.pick("ids", torch.int32, torch.int64)
        limits = torch.iinfo(dtype)
        invalid = torch.tensor([-1, -1, self.total, limits.min, limits.max, limits.max // 2 + 1])
        spoilt = torch.rand(shape) < self.pick("invalid_ids", *[0] * 12, 0.1, 0.1, 0.5, 0.9, 1)
        ids = torch.where(spoilt, invalid[torch.randint(len(invalid), shape)], ids.view(shape))
        weights = (torch.rand(shape) + 0.25) * torch.where(torch.rand(shape) < 0.1, -1, 1)
        weights = weights.to(self.pick("weights", torch.float32, torch.float64, *VALUE_DTYPES))
        return (
            self.place("ids", ids.to(dtype), any_strides=True),
            self.place("weights", weights, any_strides=True),
        )

    def _options(self):
        options = {
            "scale": self.pick("scale", 1.0, 1.0, 2.5, -0.5),
            "weight_on": self.pick("weight_on", "output", "output", "output", "input", "gate_up"),
            "combine": self.chance("combine", 0.8),
        }
        if options["combine"] and (dtype := self.pick("add", *[None] * 8, *VALUE_DTYPES)):
            options["add"] = self.place("add", torch.randn(self.tokens, self.hidden).to(dtype))
        if self.random.random() < 0.2:
            some = (self.random.randint(0, self.tokens) for _ in range(6))
            live = self.pick("live_tokens", -1, self.tokens + 9, *some)
            options["live_tokens"] = torch.tensor(live, dtype=torch.int32)
        return options

    def _router(self):
        if self.top_k > self.total or not self.chance("moe", 0.3):
            return None, None, None
        groups = self.pick("groups", 1, *(n for n in range(1, 17) if self.total % n == 0))
        fewest = -(-self.top_k * groups // self.total)
        score = self.pick("score", "softmax", "sigmoid", "sqrt_softplus", "none")
        router = om.Router(
            self.top_k,
            score=score,
            bias=torch.randn(self.total) / 8 if self.chance("router.bias", 0.5) else None,
            groups=groups,
            top_groups=self.note("top_groups", self.random.randint(fewest, groups)),
            group_score=self.pick("group_score", "top2", "max"),
            # Bare logits may add up to nothing.
            renormalize=score != "none" and self.chance("renormalize", 0.6),
            scale=self.pick("router.scale", 1.0, 2.5),
        )
        logits = torch.randn(self.tokens, self.total).to(self.pick("logits", *VALUE_DTYPES))
        padding = torch.rand(self.tokens) < 0.3 if self.chance("padding", 0.2) else None
        return router, self.place("logits", logits), padding

    def _out(self):
        """A tensor of NaN, or the name of the input that is to receive the result."""
        case = self.case
        inputs = ["x"] * (case.options["combine"] and case.x.dtype != FP8)
        inputs += ["add"] * ("add" in case.options)
        out = self.pick("out", *VALUE_DTYPES, torch.float32, *inputs)
        if out in inputs:
            return out
        slots = () if case.options["combine"] else (self.top_k,)
        return self.place(
            "out", torch.full((self.tokens, *slots, self.hidden), torch.nan, dtype=out)
        )

    def _tuning(self):
        if self.random.random() < 0.5:
            return ()
        choices = (self.pick(name, None, False, True) for name in CHOICES)
        return (Entry(self.tokens, self.top_k, *choices),)

    def _poison_what_is_unused(self):
        case = self.case
        local = model.local_ids(case.experts, case.ids.long())
        case.weights[(local < 0) | (local >= self.held)] = torch.nan
        if "live_tokens" in case.options:
            dead = case.x[max(int(case.options["live_tokens"]), 0) :]
            dead.copy_(torch.full(dead.shape, torch.nan))
