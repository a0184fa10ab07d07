"""Every format, through SGLang's loader and layer: eagerly, in a graph, reloaded and sharded."""

import pytest
import torch
from sglang.srt.model_loader.loader import DefaultModelLoader

import octomoe as om
from sglang_setup import (  # noqa: F401
    DEVICE,
    Batch,
    as_rank,
    assert_layer,
    captured,
    engine,
    load,
    loaded,
    new_layer,
    runner_backend,
    seeded_and_logged,
)
from stored import ALL_KINDS, assert_as_stored, assert_nvfp4, random_experts, tensors_of


def _like(kind, config=None, store=None, **options):
    like = ALL_KINDS[kind]
    return like._replace(
        config=config or like.config, options=like.options | options, store=store or like.store
    )


def _deepseek_v4(weight, expert):
    yield "weight", weight.data[expert].view(torch.int8)
    yield "weight_scale_inv", weight.scale[expert].view(torch.float8_e8m0fnu)


def _w4afp8(weight, expert):
    yield "weight", (weight.data[expert] ^ 0x88).view(torch.int8)
    yield "weight_scale_inv", weight.scale[expert].float()
    yield "input_scale", torch.tensor(0.01)


def _gptq_with_groups(weight, expert):
    yield from ALL_KINDS["gptq 8-bit"].store(weight, expert)
    yield "g_idx", torch.arange(weight.shape[2], dtype=torch.int32) // 128


_FP8, _GPTQ = ALL_KINDS["fp8 block"], ALL_KINDS["gptq"]
_MXFP8 = {"quant_method": "mxfp8", "activation_scheme": "dynamic"}
_OWN_KINDS = {
    "w8a8_int8": _like("compressed int8", {"quant_method": "w8a8_int8"}),
    "w8a8_fp8": _like("compressed fp8 channel", {"quant_method": "w8a8_fp8"}),
    "deepseek-v4": _like("mxfp4", _FP8.config | {"expert_dtype": "fp4"}, _deepseek_v4)._replace(
        is_fast=True
    ),
    "w4afp8": _like("compressed w4afp8", {"quant_method": "w4afp8"}, _w4afp8),
    "mxfp8": _like("modelopt mxfp8", _MXFP8, _FP8.store),
    "gptq with g_idx": _like("gptq", store=_gptq_with_groups),
    "gptq by channel": _like("gptq", _GPTQ.config | {"group_size": -1}, scales="channel"),
    "online fp8": _like("bf16", {"online": "fp8"}),
    "online mxfp8": _like("bf16", {"online": "mxfp8"}),
}

NVFP4 = ["modelopt nvfp4", "modelopt w4a16_nvfp4", "compressed nvfp4", "compressed nvfp4a16"]

#: Each kind with its layer's options. SGLang itself refuses the stored kinds that are missing here.
CASES = [
    *((kind, {}) for kind in _OWN_KINDS if not kind.startswith("online")),
    *((kind, {}) for kind in ("bf16", "fp8 block", "fp8 tensor", "modelopt fp8", "mxfp4")),
    *((f"compressed {kind}", {}) for kind in ("fp8 channel", "fp8 block", "mxfp4", "w8a16")),
    *((kind, {}) for kind in ("compressed int4", "compressed int4 with zero points")),
    *((kind, {}) for kind in ("awq", "gptq", "gptq 8-bit", "compressed w4afp8", *NVFP4)),
    ("compressed mxfp4", {"serves_fused_mxfp4": False}),
    ("compressed mxfp4 with fp8 activations", {}),
    ("awq", {"method": "moe_wna16"}),
    ("gptq with zero points", {"method": "moe_wna16"}),
]
every_format = pytest.mark.parametrize(("kind", "options"), CASES, ids=str)


@pytest.fixture(autouse=True)
def _own_kinds(monkeypatch):
    for name, kind in _OWN_KINDS.items():
        monkeypatch.setitem(ALL_KINDS, name, kind)


def addresses(layer):
    return [parameter.data_ptr() for parameter in layer.parameters()]


@every_format
def test_a_format_runs_eagerly_and_in_a_graph_that_sees_a_reload(caplog, kind, options):
    first, second, third = (random_experts(kind) for _ in range(3))
    layer, batch = loaded(kind, first, **options), Batch(first)
    assert "octomoe takes layers.0.experts" in caplog.text
    result = batch.run(layer)
    assert batch.errors(result, first).max() < 0.01
    replay, before = captured(lambda: batch.run(layer)), addresses(layer)
    assert torch.equal(replay(), result)

    load(layer, kind, second)
    assert batch.errors(replay(), second).max() < 0.01
    # As update_weights_from_disk does.
    DefaultModelLoader.restore_weights_before_loading(layer, torch.device(DEVICE))
    load(layer, kind, third)
    DefaultModelLoader.postprocess_weights(layer, torch.device(DEVICE))
    assert batch.errors(replay(), third).max() < 0.01
    assert addresses(layer) == before


@every_format
def test_a_long_batch_gets_a_fast_kernel_and_the_published_precision(kind, options):
    experts = random_experts(kind)
    layer, batch = loaded(kind, experts, **options), Batch(experts, 300)
    described = layer.octomoe.experts()
    usual = "auto" if experts.down.format in ("fp8", "int8") else "a16"
    assert described.precision == ("fast" if ALL_KINDS[kind].is_fast else usual)
    plan, errors = described.explain(300, 2), batch.errors(batch.run(layer), experts)
    if DEVICE == "cuda":
        assert (described.explain(1, 2).kernel, plan.kernel) == ("decode_mma", "sm90_wgmma")
        if described.precision != "fast" and kind != "mxfp8":
            assert (plan.precision == "a8") == (described.precision == "auto")
    assert errors.mean() < 0.05 if plan.precision == "a8" else errors.max() < 0.01


@every_format
def test_the_layer_holds_one_copy(kind, options):
    experts = random_experts(kind)
    stored = sum(tensor.nbytes for *_, tensor in tensors_of(kind, experts))
    held = sum(parameter.nbytes for parameter in loaded(kind, experts, **options).parameters())
    assert held < 1.02 * stored


@pytest.mark.parametrize("kind", ["bf16", "fp8 block", "fp8 tensor", "modelopt fp8", "mxfp4"])
def test_weights_stay_as_they_were_stored(kind):
    experts = random_experts(kind)
    assert_as_stored(loaded(kind, experts), experts)


@pytest.mark.parametrize("kind", NVFP4)
def test_nvfp4_keeps_every_value_and_both_global_scales(kind):
    experts = random_experts(kind)
    assert_nvfp4(loaded(kind, experts).octomoe.experts(), experts)


@pytest.mark.parametrize("kind", NVFP4)
def test_nvfp4_without_a_gate(kind):
    experts = random_experts(kind, layout="ungated", activation="relu2")
    assert_layer(loaded(kind, experts, activation="relu2", is_gated=False), experts)


def shards(kind, experts, ranks, **options):
    layers = []
    for rank in range(ranks):
        with as_rank(rank, tp=ranks):
            layers.append(loaded(kind, experts, **options))
    return layers


def assert_shards(layers, experts):
    batch = Batch(experts)
    assert batch.errors(sum(batch.run(layer).float() for layer in layers), experts).max() < 0.01


@every_format
def test_tensor_parallel_shards_add_up(kind, options):
    experts = random_experts(kind)
    assert_shards(shards(kind, experts, 2, **options), experts)


@pytest.mark.parametrize("kind", ["awq", "gptq"])
def test_a_shard_may_start_inside_a_group(kind):
    experts = random_experts(kind, intermediate=384)
    layers = shards(kind, experts, 2)
    assert [layer.octomoe.experts().down.offset for layer in layers] == [(0, 0), (0, 64)]
    assert_shards(layers, experts)


@pytest.mark.parametrize("ranks", [2, 4])
def test_shards_inside_fp8_blocks_keep_them_and_8_bit_activations(ranks):
    """Shards of 192 and 96, as in eighths of Qwen3-235B and Qwen3-30B."""
    experts = random_experts("fp8 block", intermediate=384)
    layers = shards("fp8 block", experts, ranks)
    for rank, layer in enumerate(layers):
        described = layer.octomoe.experts()
        assert described.down.block == (128, 128)
        assert described.down.offset == (0, rank * 384 // ranks % 128)
        assert DEVICE == "cpu" or described.explain(4096, 2).precision == "a8"
    assert_shards(layers, experts)


def test_scales_of_another_shape_are_refused():
    with as_rank(0, tp=2):
        layer = new_layer("fp8 block", random_experts("fp8 block", intermediate=384))
    scale = layer.w2_weight_scale_inv
    with pytest.raises(ValueError, match=r"has shape \[2, 6\], but needs 3 blocks of 128"):
        scale.weight_loader(scale, torch.ones(2, 6), "w2_weight_scale_inv", "w2", 0)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("kind", "block"), [("online fp8", None), ("online mxfp8", (1, 32))])
def test_online_quantisation_also_serves_a_reload(kind, block, ranks):
    first, second = random_experts(kind), random_experts(kind)
    layers, batch = shards(kind, first, ranks), Batch(first)
    assert {layer.w2_weight.dtype for layer in layers} == {torch.float8_e4m3fn}
    replay = captured(lambda: sum(batch.run(layer).float() for layer in layers))
    # FP8 rounds each of the three matrices by about 2.7%.
    assert batch.errors(replay(), first).mean() < 0.06

    for layer in layers:
        load(layer, kind, second)
        layer.quant_method.process_weights_after_loading(layer)
    gate, up, down = (
        om.quantize(weight.data, "fp8", block, scale_dtype=block and torch.uint8)
        for weight in (*second.gate_up, second.down)
    )
    assert batch.errors(replay(), om.Experts((gate, up), down)).max() < 0.01


@pytest.mark.parametrize(
    ("kind", "runner"),
    [
        ("mxfp4", "marlin"),
        ("deepseek-v4", "marlin"),
        ("mxfp8", "flashinfer_trtllm"),
        ("modelopt nvfp4", "marlin"),
    ],
)
def test_the_runner_that_sglang_chose_neither_pads_nor_scales(kind, runner):
    experts = random_experts(kind, hidden=384)
    with runner_backend(runner):
        layer = loaded(kind, experts, routed_scaling_factor=2.5)
        assert not layer.should_fuse_routed_scaling_factor_in_topk
        assert_as_stored(layer, experts)
        assert_layer(layer, experts, scale=2.5 if DEVICE == "cuda" else 1.0)


def test_a_nan_code_is_refused_after_loading():
    experts = random_experts("fp8 block")
    experts.down.data.view(torch.uint8)[2, 5, 7] = 0x7F
    with pytest.raises(ValueError, match=r"layers\.0\.experts has a NaN"):
        loaded("fp8 block", experts)
