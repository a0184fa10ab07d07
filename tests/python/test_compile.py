"""torch.compile, and the operators that it sees."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import octomoe as om
from cases import make_case
from conftest import Backend
from variants import VARIANTS


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def every_call(case, router):
    def calls(x, logits):
        ids, weights = router(logits)
        chosen = torch.empty_like(ids)
        slots, starts, counts = om.sort(ids, 4, align=3)
        rows = x[slots.clamp(min=0) // 2]
        return (
            case.experts(x, ids, weights, combine=False, scale=0.5),
            om.moe(x, logits, router, case.experts, add=x, ids_out=chosen),
            case.experts.grouped(rows, starts, counts, out=torch.zeros_like(rows)),
            chosen,
            slots,
        )

    return calls


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_graph_serves_every_token_count(device, compiler):
    case = make_case(Backend(device, "auto"), tokens=300, bias=True)
    calls = every_call(case, om.Router(2, bias=torch.rand(4, device=device)))
    compiled = torch.compile(calls, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (7, 2, 300):
        inputs = case.x[:tokens].clone(), torch.randn(tokens, 4, device=device)
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            assert all(map(torch.equal, compiled(*inputs), calls(*inputs)))


@pytest.mark.parametrize(
    "name",
    [
        "activation_per_expert",
        "expert_map",
        "gpt_oss",
        "int4_gate_up_packed_zeros_by_group",
        "live_tokens",
        "nvfp4_interleaved_halves",
        "shard_in_mid_block",
        "situ_mxfp4",
        "strided_inputs",
        "x_fp8_per_block",
    ],
)
def test_a_traced_call_has_the_same_bits(device, name):
    case = VARIANTS[name](Backend(device, "auto"), tokens=9)

    def call(*inputs):
        return case.experts(*inputs, **case.options)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(case.x, case.ids, case.weights), case.run())


def test_a_traced_call_takes_each_layer_as_it_now_is(device):
    first, second = (
        make_case(Backend(device, "auto"), activation=kind) for kind in ("silu", "gelu")
    )

    @torch.compile(fullgraph=True, backend="aot_eager")
    def in_place(experts, x, ids, weights, workspace):
        return experts(x, ids, weights, out=x, workspace=workspace)

    workspace = torch.empty(first.experts.workspace_bytes(5, 2), dtype=torch.uint8, device=device)
    for case in (first, second, first):
        case.experts.down.scale.mul_(3)
        expected = case.run()
        in_place(case.experts, case.x, case.ids, case.weights, workspace)
        assert torch.equal(case.x, expected)


def test_backward_through_a_traced_call_raises(device):
    case = make_case(Backend(device, "auto"))
    expected = case.run()
    compiled = torch.compile(
        lambda x: case.experts(x, case.ids, case.weights), fullgraph=True, backend="aot_eager"
    )
    result = compiled(case.x.requires_grad_())
    assert torch.equal(result, expected)
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


def test_the_operators_pass_opcheck(device, monkeypatch):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            if operator.namespace == "octomoe":
                seen.append((operator, args))
            return operator(*args, **kwargs or {})

    # opcheck compares each input before and after, which PyTorch cannot do in FP8.
    case = make_case(Backend(device, "auto"), format="int8", bias=True)
    with monkeypatch.context() as patch, Recorder():
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        every_call(case, om.Router(2))(case.x, torch.randn(5, 4, device=device))
    assert len({operator for operator, _ in seen}) == 4
    for operator, args in seen:
        for argument, value in zip(operator._schema.arguments, args, strict=True):
            if argument.is_write and value is not None:
                value.zero_()  # Or a write of the same result would go unseen.
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}
