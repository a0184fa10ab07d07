"""Where `OCTOMOE_GPU_BYTES` meets vLLM: building, loading and stepping a model."""

import functools
import types
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.v1.worker.worker_base import WorkerWrapperBase

from octomoe.integrations import _budget
from octomoe.integrations._budget import Offload, refuse_if

logger = init_logger("vllm.octomoe")
_own_create_model = BaseModelLoader.create_model
_own_execute_model = WorkerWrapperBase.execute_model


def install() -> None:
    BaseModelLoader.create_model = _create_model
    WorkerWrapperBase.execute_model = _execute_model


def _create_model(*args: Any, **kwargs: Any) -> Any:
    model = _own_create_model(*args, **kwargs)
    _budget.settle(logger)
    return model


def _execute_model(*args: Any, **kwargs: Any) -> Any:
    _budget.step()
    return _own_execute_model(*args, **kwargs)


def attach(layer: Any, method: Any) -> None:
    """Before `method`, which is ours, makes the layer's parameters."""
    config, moe = get_current_vllm_config(), method.moe
    parallel, offload = config.parallel_config, config.offload_config
    refuse_if(moe.moe_parallel_config.enable_eplb, "--enable-eplb")
    refuse_if(parallel.use_ubatching, "--enable-dbo or --ubatch-size")
    refuse_if(moe.activation_format.is_batched, f"--all2all-backend {parallel.all2all_backend}")
    refuse_if(offload.uva.cpu_offload_gb > 0, "--cpu-offload-gb")
    refuse_if(offload.prefetch.offload_group_size > 0, "--offload-group-size")
    refuse_if(config.load_config.load_format == "ipc_cache", "--load-format ipc_cache")

    ranks = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
    method.offload = Offload(layer, torch.empty(0).device, ranks, logger)
    method.requires_device_loading = False
    if not method.uses_meta_device:  # Online quantisation has only GPU kernels.
        get_layerwise_info(layer).stage_on_cpu = True

    own_loader = type(layer).weight_loader

    @functools.wraps(own_loader)
    def load(layer: Any, *args: Any, **kwargs: Any) -> Any:
        layer.quant_method.offload.mark_stale()
        return own_loader(layer, *args, **kwargs)

    layer.weight_loader = types.MethodType(load, layer)
    # vLLM ends every load and reload with this, even one that has passed the loaders by.
    layer.process_weights_after_loading = method.offload.refresh
