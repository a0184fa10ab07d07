"""Random layers and calls on every back end, against the model.

    pytest tests/python/test_fuzz.py -k cuda-a16 --fuzz-seconds 60 --fuzz-seed 1

With `-s` it names each case before running it, which finds one that crashes or hangs.
"""

import contextlib
import dataclasses
import itertools
import random
import time
import traceback
from collections import Counter

import numpy
import pytest
import torch

import model
import octomoe as om
from cases import make_case
from conftest import Backend
from fuzz_cases import Draw, copied, memory_of
from fuzz_limits import limits, shares_of_limits

QUICK_CASES = 20
MOST_FAILURES = 20


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def modelled(case, plan):
    inputs = (case.x, case.ids, case.weights)
    return model.layer(case.experts, *inputs, a8=plan.precision == "a8", **case.options)


def check_routing(router, logits, ids, weights):
    """Leaves out the tokens whose choice a nudge changes, since FP32 may decide their near ties."""
    expected_ids, expected_weights = model.routing(router, logits)
    settled = torch.ones(len(ids), dtype=torch.bool)
    for nudge, sign in itertools.product(torch.randn(3, logits.shape[1]) / 4000, (-1, 1)):
        bias = sign * nudge + (0 if router.bias is None else router.bias)
        nudged, _ = model.routing(dataclasses.replace(router, bias=bias), logits)
        settled &= (nudged == expected_ids).all(1)
    assert torch.equal(ids[settled], expected_ids[settled]), "the router chose other experts"
    close = torch.allclose(weights[settled].double(), expected_weights[settled], rtol=1e-5, atol=0)
    assert close, "the router gave other weights"


class Trial:
    """A drawn case on a device."""

    def __init__(self, draw, device):
        self.draw, self.device = draw, device
        self.case = copied(draw.case, device)
        self.case.experts = self.case.experts._with_tuning(*draw.tuning)
        self.plan = self.case.experts.explain(draw.tokens, draw.top_k)
        self.routing = copied((draw.router, draw.logits, draw.padding), device)

    def route(self):
        """Gives the case its router's ids and weights."""
        router, logits, padding = self.routing
        ids, weights = router(logits)
        check_routing(self.draw.router, self.draw.logits, ids.cpu(), weights.cpu())
        ids = ids if padding is None else ids.masked_fill(padding[:, None], -1)
        self.case.ids, self.case.weights = ids, weights
        self.draw.case.ids, self.draw.case.weights = ids.cpu(), weights.cpu()

    def run(self, *, routed=False):
        """The result, on the CPU. Nothing round it may be written."""
        drawn = self.draw.case
        x, options, out = copied((drawn.x, drawn.options, self.draw.out), self.device)
        out = {"x": x, **options}[out] if isinstance(out, str) else out
        case = dataclasses.replace(self.case, x=x, options=options)
        before = copied(out, "cpu")
        if routed:
            router, logits, padding = self.routing
            chosen = torch.empty_like(case.ids)
            options |= {"out": out, "ids_out": chosen, "padding": padding}
            om.moe(x, logits, router, case.experts, **options)
            assert torch.equal(chosen, case.ids), "moe chose other experts than its router"
        else:
            case.run(out=out)
        result = copied(out, "cpu")
        assert torch.equal(memory_of(before.copy_(result)), memory_of(result)), "wrote outside out"
        return result

    def run_alone(self, tokens, dtype):
        """The result of the first tokens, in a batch of their own."""
        case = self.case
        options = {
            name: value[:tokens] if name in ("x_scale", "add") else value
            for name, value in case.options.items()
        }
        inputs = (case.x[:tokens], case.ids[:tokens], case.weights[:tokens])
        slots = () if options["combine"] else case.ids.shape[1:]
        out = torch.empty(tokens, *slots, case.x.shape[1], dtype=dtype, device=self.device)
        return case.experts(*inputs, out=out, **options).cpu()

    def check(self):
        """Returns the largest share of its limit that an error takes."""
        if self.draw.router:
            self.route()
        result, drawn = self.run(), self.draw.case
        expected = modelled(drawn, self.plan)
        shares = shares_of_limits(result, expected, limits(drawn, self.plan))
        worst = tuple(map(int, numpy.unravel_index(int(shares.argmax()), shares.shape)))
        assert float(shares[worst]) <= 1, (
            f"{int((shares > 1).sum())} of {shares.numel()} values are wrong. At {worst} is "
            f"{result[worst]:.6g}, not {expected[worst]:.6g}: {shares[worst]:.3g} times its limit"
        )
        with threads(self.draw.random.choice((2, 3, 5)) if self.device == "cpu" else 1):
            same = torch.equal(self.run(routed=self.draw.router is not None), result)
        assert same, "a second call gave other bits"
        if drawn.experts.batch_invariant:
            some = min(self.draw.tokens, self.draw.random.choice((1, 3, 70)))
            same = torch.equal(self.run_alone(some, result.dtype), result[:some])
            assert same, f"the first {some} tokens have other bits when alone"
        return float(shares[worst])


def case_numbers(config, backend):
    if config.option.fuzz_case is not None:
        return [config.option.fuzz_case]
    source = random.Random(f"{config.option.fuzz_seed} {backend}")
    numbers = (source.getrandbits(32) for _ in itertools.count())
    if config.option.fuzz_seconds is None:
        return itertools.islice(numbers, QUICK_CASES)
    end = time.monotonic() + config.option.fuzz_seconds
    return itertools.takewhile(lambda _: time.monotonic() < end, numbers)


@pytest.fixture
def report(request, capsys):
    """Shows a line at once in a long run, which may not live to its end."""
    is_long = request.config.option.fuzz_seconds is not None

    def show(text):
        with capsys.disabled() if is_long else contextlib.nullcontext():
            print(f"\n{text}", flush=True)

    return show


@threads(1)  # Several processes share the cores.
def test_fuzz(backend, request, report):
    counts, worst, failures = Counter(), Counter(), []
    for number in case_numbers(request.config, backend):
        if request.config.option.capture == "no":
            report(f"case {number}")
        draw, kernel = None, "no kernel"
        try:
            draw = Draw(number, a8=backend.precision == "a8")
            trial = Trial(draw, backend.device)
            kernel = f"{trial.plan.kernel} {trial.plan.precision}"
            counts[kernel] += 1
            worst[kernel] = max(worst[kernel], trial.check())
        except Exception as error:
            failures.append(number)
            is_wrong = isinstance(error, AssertionError)
            what = str(error).splitlines()[0] if is_wrong else traceback.format_exc()
            command = (
                f"pytest 'tests/python/test_fuzz.py::{request.node.name}' --fuzz-case {number}"
            )
            report(f"FAILED on {kernel}: {what}\n  {draw}\n  {command}")
            # A GPU's error outlasts its call.
            if len(failures) == MOST_FAILURES or "CUDA" in what:
                break
    lines = (
        f"{backend}: {count} cases on {kernel}, with errors up to {worst[kernel]:.0%} of the limit"
        for kernel, count in sorted(counts.items())
    )
    report("\n".join(lines))
    assert not failures


def with_a_wrong_scale(weight):
    scale = weight.scale.clone()
    scale[:, -1, -1] *= 2
    return dataclasses.replace(weight, scale=scale)


def without_its_last_column(weight):
    data = weight.data.clone()
    data.view(torch.uint8)[..., -1] = 0
    return dataclasses.replace(weight, data=data)


@pytest.mark.parametrize("precision", ["a16", "a8"])
@pytest.mark.parametrize("matrix", ["gate_up", "down"])
@pytest.mark.parametrize("spoil", [with_a_wrong_scale, without_its_last_column])
def test_the_widest_limits_catch_a_small_fault(precision, matrix, spoil):
    case = make_case(Backend("cpu", precision), tokens=400, scales=(1, 128))
    case.options = {"scale": 1.0, "weight_on": "output", "combine": True}
    plan = dataclasses.replace(case.experts.explain(400, 2), kernel="sm90_wgmma")
    expected, allowed = modelled(case, plan), limits(case, plan)
    assert shares_of_limits(case.run(), expected, allowed).max() <= 1
    case.change_experts(**{matrix: spoil(getattr(case.experts, matrix))})
    assert shares_of_limits(case.run(), expected, allowed).max() > 1
