"""Has each exporter write the tiny checkpoints in this folder, from seeded random weights.

    pip install gptqmodel autoawq auto-round nvidia-modelopt    # in an environment of their own
    python make.py gptqmodel autoawq auto_round modelopt

Beside each checkpoint, `values.safetensors` has the matrices of expert 1 as the exporter's own
reader gives them. The files here are from GPTQModel 7.7.0, AutoAWQ 0.2.7, AutoRound 0.16.1 and
ModelOpt 0.49.0.
"""

import copy
import json
import sys
import tempfile
import types
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN, INTERMEDIATE = 64, 32
BLOCK = "model.layers.0.mlp"
SHAPES = {
    "gate": (INTERMEDIATE, HIDDEN),
    "up": (INTERMEDIATE, HIDDEN),
    "down": (HIDDEN, INTERMEDIATE),
}
SIZES = {
    "vocab_size": 32,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "initializer_range": 0.125,
}
QWEN = SIZES | {"model_type": "qwen3_moe", "num_experts": 2, "moe_intermediate_size": INTERMEDIATE}
GPT_OSS = SIZES | {"model_type": "gpt_oss", "num_local_experts": 2, "intermediate_size": 32}


def write(name, tensors, values, documents):
    folder = Path(__file__).with_name(name)
    folder.mkdir(exist_ok=True)
    block = {key: tensor.contiguous() for key, tensor in tensors.items() if key.startswith(BLOCK)}
    save_file(block, folder / "model.safetensors")
    save_file({k: v.half().contiguous() for k, v in values.items()}, folder / "values.safetensors")
    for file, document in documents.items():
        (folder / file).write_text(json.dumps(document) + "\n")


def write_linears(name, description, pack):
    """pack(module, linear) gives the exporter's own layer, and the values that it reads there."""
    torch.manual_seed(0)
    tensors, values = {f"{BLOCK}.gate.weight": torch.randn(2, HIDDEN).half()}, {}
    for expert in range(2):
        for projection, (rows, cols) in SHAPES.items():
            linear = torch.nn.Linear(cols, rows, bias=projection == "down").requires_grad_(False)
            linear.weight[::5, :16].abs_()  # Groups with no negative weight have a zero point of 0.
            module = f"{BLOCK}.experts.{expert}.{projection}_proj"
            stored, values[projection] = pack(module, linear)
            tensors |= {f"{module}.{key}": tensor for key, tensor in stored.items()}
    write(name, tensors, values, {"config.json": QWEN | {"quantization_config": description}})


def gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig, Quantizer
    from gptqmodel.utils import model as versions

    def pack(config, module, linear):
        bits, size, sym = (
            config.dynamic_get(module, key, getattr(config, key))
            for key in ("bits", "group_size", "sym")
        )
        rows, cols = linear.weight.shape
        groups = (torch.randperm(cols) if config.desc_act else torch.arange(cols)) // size
        quantizer = Quantizer(QuantizeConfig(bits=bits, sym=sym))
        quantizer.configure(perchannel=True)
        scales, zeros = [], []
        for group in groups.unique():
            own = linear.weight[:, groups == group]
            quantizer.find_params(own, weight=True)
            linear.weight[:, groups == group] = quantizer.quantize(own)
            scales.append(quantizer.scale)
            zeros.append(quantizer.zero)
        layer = TorchLinear(bits, size, sym, config.desc_act, cols, rows, linear.bias is not None)
        layer.pack_original(linear, torch.cat(scales, 1), torch.cat(zeros, 1), groups.int())
        if config.format == "gptq":
            versions.convert_gptq_v2_to_v1_format_module(layer, config)
        stored = copy.deepcopy(layer.state_dict())
        if config.format == "gptq":
            versions.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
        return stored, layer.dequantize_weight().T

    usual = {"bits": 4, "group_size": 16, "desc_act": False, "offload_to_disk": False}
    dynamic = {r"+:.*up_proj": {"bits": 8, "sym": False}, r"+:.*down_proj": {"group_size": 32}}
    variants = {
        "asymmetric": {"sym": False},
        "v2": {"sym": False, "format": "gptq_v2"},
        "dynamic": {"sym": True, "dynamic": dynamic},
        "desc_act": {"sym": False, "desc_act": True},
    }
    for name, options in variants.items():
        config = QuantizeConfig(**usual | options)
        write_linears(
            f"gptqmodel-{name}",
            config.to_dict(),
            lambda *layer, config=config: pack(config, *layer),
        )


def autoawq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    def pack(_, linear):
        settings = types.SimpleNamespace(group_size=16, zero_point=True, w_bit=4)
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, linear.weight)
        linear.weight.copy_(rounded)
        layer = WQLinear_GEMM.from_linear(linear, 4, 16, scales=scales.T, zeros=zeros.T)
        return layer.state_dict(), dequantize_gemm(
            layer.qweight, layer.qzeros, layer.scales, 4, 16
        ).T

    write_linears("autoawq", AwqConfig(q_group_size=16).to_transformers_dict(), pack)


def tiny_model(sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model.config.architectures = [type(model).__name__]
    return model.eval()


def keep(name, folder, values):
    """The MoE block of a model that was exported whole."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    paths = (folder / file for file in ("config.json", "hf_quant_config.json"))
    documents = {path.name: json.loads(path.read_text()) for path in paths if path.exists()}
    write(name, tensors, values, documents)


def auto_round():
    from auto_round import AutoRound

    variants = {
        "symmetric": {
            "scheme": "W4A16",
            "group_size": 32,
            "layer_config": {"up_proj": {"bits": 8}},
        },
        "asymmetric": {"scheme": "W4A16", "group_size": 32, "sym": False, "format": "gptqmodel"},
        "awq": {"scheme": "W4A16", "group_size": 32, "sym": False, "format": "auto_awq"},
        "mxfp4": {"scheme": "MXFP4"},
    }
    for name, options in variants.items():
        format = ":".join(filter(None, ("auto_round", options.pop("format", None))))
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer = transformers.ByT5Tokenizer()
            job = AutoRound(tiny_model(QWEN), tokenizer, iters=0, disable_opt_rtn=True, **options)
            job.quantize_and_save(scratch, format=format)
            folder = next(Path(scratch).rglob("config.json")).parent
            reader = transformers.AutoRoundConfig(backend="auto" if name == "mxfp4" else "torch")
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, quantization_config=reader, dtype=torch.float16
            )
            values = {}
            for projection, (_, cols) in SHAPES.items():
                layer = model.get_submodule(f"{BLOCK}.experts.1.{projection}_proj")
                values[projection] = layer(torch.eye(cols, dtype=model.dtype)).detach().T
            keep(f"auto_round-{name}", folder, values)


def modelopt():
    if not hasattr(torch.jit, "script"):  # ModelOpt needs it to import, and PyTorch dropped it.
        torch.jit.script = lambda function: function
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    def values_of(name, experts, key):
        stack = getattr(experts, key).clone()
        if name == "fp8_stacked":
            return getattr(experts, f"{key}_weight_quantizer")(stack)[1].T
        if name == "mxfp8":
            codes, scale = qtensor.MXFP8QTensor.quantize(stack[1])
            return codes.dequantize(scale=scale)
        if name == "mxfp4":
            codes, scale = qtensor.MXFP4QTensor.quantize(stack[1], 32)
            return codes.dequantize(scale=scale, block_sizes={-1: 32})
        if name.startswith("nvfp4"):
            stacked = name.endswith("stacked")  # Then all experts share a global scale.
            overall = stack.abs().max().float() / (6 * 448) if stacked else None
            codes, scale, overall = qtensor.NVFP4QTensor.quantize(
                stack[1].T.contiguous() if stacked else stack[1],
                16,
                weights_scaling_factor_2=overall,
            )
            return codes.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})
        return getattr(experts, f"{key}_weight_quantizers")[1](stack[1])

    variants = {
        "fp8": (QWEN, mtq.FP8_DEFAULT_CFG),
        "fp8_channel": (QWEN, mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
        "fp8_block": (QWEN, mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG),
        "fp8_stacked": (GPT_OSS, mtq.FP8_DEFAULT_CFG),
        "int8": (QWEN, mtq.INT8_WEIGHT_ONLY_CFG),
        "int4": (QWEN, mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG),
        "mxfp8": (QWEN, mtq.MXFP8_DEFAULT_CFG),
        "mxfp4": (QWEN, mtq.MXFP4_DEFAULT_CFG),
        "nvfp4": (QWEN, mtq.NVFP4_DEFAULT_CFG),
        "nvfp4_stacked": (GPT_OSS, mtq.NVFP4_DEFAULT_CFG),
    }
    for name, (sizes, usual) in variants.items():
        config = copy.deepcopy(usual)
        for entry in config["quant_cfg"]:
            blocks = (entry.get("cfg") or {}).get("block_sizes") or {}
            blocks.update({axis: 16 for axis, size in blocks.items() if size == 128})
        # Running the formats with small float blocks needs a GPU, and exporting them does not.
        runs = not name.startswith(("mx", "nv"))
        calibrate = (lambda model: model(torch.arange(32)[None])) if runs else None
        model = mtq.quantize(tiny_model(sizes), config, calibrate).requires_grad_(False)
        experts = model.get_submodule(f"{BLOCK}.experts")
        gate_up, down = (values_of(name, experts, key) for key in ("gate_up_proj", "down_proj"))
        gate, up = (gate_up[0::2], gate_up[1::2]) if sizes is GPT_OSS else gate_up.chunk(2)
        with tempfile.TemporaryDirectory() as scratch:
            export_hf_checkpoint(model, export_dir=scratch)
            keep(f"modelopt-{name}", Path(scratch), {"gate": gate, "up": up, "down": down})


if __name__ == "__main__":
    for exporter in sys.argv[1:]:
        {one.__name__: one for one in (gptqmodel, autoawq, auto_round, modelopt)}[exporter]()
