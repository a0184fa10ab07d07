"""What every adapter promises."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from adapters import cutlass, engine_case, entry_points, flashinfer_case, tensors
from cases import Case, assert_right, overall_error
from octomoe.bench import peers
from octomoe.bench.data import random_experts, random_inputs
from octomoe.bench.shapes import Shape
from octomoe.compat import flashinfer, sglang, vllm

CUTLASS = "vllm.cutlass_moe_fp8"
NAMES = [*entry_points(engine_case("cpu", hidden=128, intermediate=128)[0]), CUTLASS]


def entry_point(name, device, factor=1.0, tokens=5):
    """The case, the function of x and logits, and logits."""
    case, _ = engine_case(device, "fp8 channel" if name == CUTLASS else "fp8 block", tokens=tokens)
    if name.endswith("cpu"):
        case.change_experts(precision="a16")

    def through_cutlass(x, logits):
        routing = vllm.grouped_topk(x, logits, 2, True, 1, 1, "sigmoid", factor)
        return cutlass(case, x, *routing, out_dtype=torch.bfloat16)

    function = through_cutlass if name == CUTLASS else entry_points(case, factor)[name]
    return case, function, torch.randn(tokens, 4, device=device)


@pytest.mark.parametrize("name", NAMES)
def test_17_the_routed_scale_applies_once(device, name):
    """vllm#24119, sglang#8511"""
    case, function, logits = entry_point(name, device, factor=2.5)
    scores, case.ids = logits.sigmoid().topk(2)
    case.weights = 2.5 * scores / scores.sum(1, True)
    assert_right(case, function(case.x, logits))


def assert_replays(function, change):
    """A captured call follows new values at the same addresses."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = function()
    for _ in range(2):
        change()
        graph.replay()
        torch.testing.assert_close(captured, function(), rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [3, 600])
@pytest.mark.parametrize("name", NAMES)
def test_a_graph_follows_its_inputs_and_weights(cuda, name, tokens):
    case, function, logits = entry_point(name, cuda, tokens=tokens)
    down = case.experts.down

    def change():
        case.x.normal_()
        logits.normal_()
        down.scale.mul_(-2)
        down.data.view(torch.uint8).copy_(down.data.view(torch.uint8).flip(0))

    assert_replays(lambda: function(case.x, logits), change)


def routing_steps(logits, bias, expert_map):
    weights, ids, slots = vllm.fused_topk(logits, logits, 2, True, torch.int64)
    padding = logits[:, 0] > 1
    return (
        weights,
        slots,
        *vllm.grouped_topk(logits, logits, 2, True, 4, 2, "sigmoid", bias, 2.5, padding),
        *vllm.moe_align_block_size(ids, 4, 8, expert_map),
        *vllm.moe_align_block_size(ids, 4, 8, expert_map, True, True, True),
    )


def routing_inputs(device):
    expert_map = torch.arange(-4, 4, device=device).clamp(min=-1)
    return torch.randn(9, 8, device=device), torch.rand(8, device=device), expert_map


def test_routing_in_a_graph(cuda):
    inputs = routing_inputs(cuda)
    assert_replays(lambda: routing_steps(*inputs), inputs[0].normal_)


def in_steps(device, method):
    _, given = flashinfer_case(device, experts=9, top_k=1)
    replay = torch.zeros(5, 1, dtype=torch.int16, device=device)
    given |= {"num_fused_shared_experts": 1, "routing_replay_out": replay}
    given |= {"routing_method_type": method, "routing_bias": torch.rand(8, device=device)}
    return given, lambda: (flashinfer.trtllm_fp8_block_scale_moe(**given), replay.clone())


@pytest.mark.parametrize("method", [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12])
def test_flashinfers_routing_types_in_a_graph(cuda, method):
    given, function = in_steps(cuda, method)
    assert_replays(function, given["routing_logits"].normal_)


def assert_traces(function, *inputs):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_torch_compile(device, name):
    case, function, logits = entry_point(name, device, factor=2.5)
    assert_traces(function, case.x, logits)


def test_torch_compile_of_the_routing(device):
    assert_traces(routing_steps, *routing_inputs(device))
    assert_traces(in_steps(device, 11)[1])


class LargestResult(TorchDispatchMode):
    """Of the tensors that PyTorch computes, which leaves out views and empty ones."""

    elements = 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not (operator.is_view or "empty" in str(operator)):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("name", NAMES)
def test_no_weight_is_copied(device, name):
    case, function, logits = entry_point(name, device)
    with LargestResult() as largest:
        function(case.x, logits)
    assert largest.elements <= case.x.numel()


def test_no_tokens(device):
    case, given = engine_case(device)
    case.x, case.ids, case.weights = case.x[:0], case.ids[:0], case.weights[:0]
    assert vllm.fused_experts(*tensors(case), **given).shape == (0, 256)
    assert sglang.fused_experts_impl(*tensors(case), **given, no_combine=True).shape == (0, 2, 256)
    assert vllm.fused_topk(case.x, case.x, 2, True)[1].shape == (0, 2)


@pytest.mark.parametrize("tokens", [16, 2048])
@pytest.mark.parametrize("scales", ["block", "channel", "tensor"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_our_error_is_within_5_percent_of_the_engines(cuda, engine, scales, tokens):
    if engine not in peers.installed(cuda):
        pytest.skip(f"{engine} is not installed")
    shape = Shape("small", 8, 8, 2, 1024, 512, scales=scales)
    experts = random_experts(shape, torch.device(cuda))
    batch = random_inputs(shape, tokens, torch.device(cuda))
    (peer,) = peers.contenders([engine], [experts], "this test")
    theirs = peer.settings(batch, False)[0](0, batch).result()

    first, second = experts.gate_up, experts.down
    function = {"vllm": vllm.fused_experts, "sglang": sglang.fused_experts_impl}[engine]
    given = {"w1_scale": first.scale, "w2_scale": second.scale, "block_shape": first.block}
    ours = function(
        batch.x, first.data, second.data, batch.weights, batch.ids, use_fp8_w8a8=True, **given
    )
    expected = Case(experts, *batch[:3]).model()
    assert overall_error(ours, expected) <= 1.05 * overall_error(theirs, expected)
