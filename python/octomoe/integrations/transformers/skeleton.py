"""Having transformers build a model and load all of it but its routed experts."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from octomoe.activation import Activation
from octomoe.checkpoint.config import activation_of
from octomoe.checkpoint.family import Family
from octomoe.experts import Experts
from octomoe.hybrid.experts import Hybrid
from octomoe.integrations.transformers import attachments, registry
from octomoe.integrations.transformers.gating import recognise
from octomoe.integrations.transformers.modules import (
    ExpertsModule,
    JetMoeBlock,
    Llama4Block,
    NormedExpertsModule,
    Replacement,
    llama4_gating,
)

_METHOD = "octomoe-skeleton"
_BLOCKS: dict[str, type[Llama4Block | JetMoeBlock]] = {
    "Llama4TextMoe": Llama4Block,
    "JetMoeMoE": JetMoeBlock,
}
#: The language model's layers, and not those of a vision tower, a talker or a draft model.
_LAYER = re.compile(
    r"(?:(?:model|language_model|backbone|thinker|llm|decoder|encoder)\.)*layers\.(\d+)\..+"
)


class Deferred:
    """A tensor that is read when transformers comes to it, as a safetensors slice is."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


class Vacancy:
    """A module of transformers' whose experts' weights were taken out while it was on meta."""

    def __init__(self, model: Any, name: str, config: Family, room_bytes: int) -> None:
        self._model, self._name = model, name
        own = self._own = model.get_submodule(name)
        block = self._block = _BLOCKS.get(type(own).__name__)
        self._projections = block.PROJECTIONS if block else registry.projection_names(own)
        self._gating = self._recognised(activation_of(config, shared=False))
        shape = own.get_parameter(self._projections[1]).shape
        sizes = [config.experts, config.expert_hidden, config.intermediate]
        if (shape[0], sorted(shape[1:])) != (sizes[0], sorted(sizes[1:])):
            raise ValueError(
                f"from_pretrained: {name} has experts of {list(shape)}, but the checkpoint has "
                f"{sizes}."
            )
        for path, parameter in [*own.named_parameters()]:
            if path.removesuffix("_bias") in self._projections:
                holder, _, key = path.rpartition(".")
                delattr(own.get_submodule(holder), key)
                # Something for the model's initialiser to find.
                own.get_submodule(holder).register_buffer(key, parameter.new_empty(0), False)
                model.all_tied_weights_keys.pop(f"{name}.{path}", None)
        # A device map counts this, and puts it where the experts belong.
        room = torch.empty(room_bytes, dtype=torch.uint8, device="meta")
        own.register_buffer("room", room, persistent=False)

    def _recognised(self, likely: Activation) -> dict[str, Any]:
        own = self._own
        if self._block is Llama4Block:
            return llama4_gating(own.experts)
        if self._block is JetMoeBlock:
            return {"layout": "gate_up", "activation": likely}
        function = own._apply_gate if own.has_gate else own.act_fn
        return recognise(own, function, gated=own.has_gate, likely=likely)

    @property
    def activation(self) -> Any:
        """The module's own, which the caller's options may have changed."""
        return self._gating["activation"]

    def clear(self) -> torch.device:
        """Frees the room that was kept, and says where it was."""
        device: torch.device = self._own.room.device
        del self._own.room
        return device

    def fill(self, experts: Experts | Hybrid) -> Replacement:
        own, names = self._own, self._projections
        new: Replacement
        if self._block:
            new = self._block(experts, own)
        elif getattr(own, "has_post_expert_norm", False):
            new = NormedExpertsModule(experts, own)
        else:
            is_interleaved = self._gating["layout"] == "interleaved"
            new = ExpertsModule(experts, names, own.is_transposed, is_interleaved)
        new.is_unlike_original = new.has_bias and not getattr(own, "has_bias", False)
        attachments.move_hooks(own, new)
        self._model.set_submodule(self._name, new)
        return new


def modules_by_layer(model: nn.Module) -> Mapping[int, list[str]]:
    """Those with routed experts. If an encoder shares a layer with the decoder, it comes last."""
    found: dict[int, list[str]] = {}
    for name, module in model.named_modules():
        is_ours = registry.reaches(module) or type(module).__name__ in _BLOCKS
        if is_ours and (match := _LAYER.fullmatch(name)):
            found.setdefault(int(match[1]), []).append(name)
    return {index: sorted(names, key=lambda n: "encoder" in n) for index, names in found.items()}


class Emptying(QuantizationConfigMixin):
    """As a `quantization_config`, has transformers call `empty(model)` before it loads weights."""

    def __init__(self, empty: Callable[[Any], None]) -> None:
        self.quant_method: Any = _METHOD
        self.empty = empty

    def __deepcopy__(self, _: object) -> "Emptying":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Emptier(HfQuantizer):
    quantization_config: Emptying
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = {str(place) for place in device_map.values()} if type(device_map) is dict else {}
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "from_pretrained: device_map offloads a part of the model, but must not. Pass "
                "gpu_bytes, which keeps the experts that do not fit in host memory."
            )

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.quantization_config.empty(model)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """Leaves an ordinary model. Under a quantiser, transformers 5.17 checks no shape."""
        for name, tensor in model.state_dict().items():
            if tensor.shape != self._shapes.get(name, tensor.shape):
                raise ValueError(
                    f"from_pretrained: {name} has shape {list(tensor.shape)}, but the "
                    f"configuration needs {list(self._shapes[name])}."
                )
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        for module in model.modules():
            if hasattr(module, "config"):
                vars(module.config).pop("quantization_config", None)
        # It kept only the renamings that it used. Saving needs those of the experts too.
        model._weight_conversions = None
