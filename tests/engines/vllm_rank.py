"""One of two ranks on the CPU, which checks a layer in one parallel mode.

Its arguments are the mode, its rank, and a file at which the two meet.
"""

import vllm_setup  # noqa: F401  # isort: skip (it must come before vLLM)

import os
import sys

import torch
from vllm import distributed
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.plugins import load_general_plugins
from vllm.v1.worker.workspace import init_workspace_manager

import octomoe as om
from cases import row_errors
from stored import random_experts
from vllm_layers import inputs_for, loaded_layer

MODES = {
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "data": {"data_parallel_size": 2},
    "data and expert": {"data_parallel_size": 2, "enable_expert_parallel": True},
}
TOKENS = (7, 3)


def all_gatherv(self, tensors, dim=0, sizes=None):
    """vLLM has this and the next for NCCL alone."""
    if isinstance(tensors, torch.Tensor):
        return all_gatherv(self, [tensors])[0]
    both = [None, None]
    torch.distributed.all_gather_object(both, tensors, self.cpu_group)
    return [torch.cat(pair) for pair in zip(*both, strict=True)]


def reduce_scatterv(self, tensor, dim=0, sizes=None):
    total = tensor.float()
    torch.distributed.all_reduce(total, group=self.cpu_group)
    return total.split(sizes)[self.rank_in_group].to(tensor.dtype)


def weigh_hashed(logits, ids, *_):
    """Only vLLM's CPU build has this operator. vLLM has looked the ids up by then."""
    assert len(ids) == len(logits)
    weights = torch.nn.functional.softplus(logits).sqrt().gather(1, ids.long())
    return weights / weights.sum(1, keepdim=True), ids


def check(config, rank, kind, hashed):
    """A hashed layer, as DeepSeek-V4 has, finds its experts from the token's id."""
    torch.manual_seed(0)
    experts = random_experts(kind, 4, 256, 384)  # By tensor, ranks meet within a scale block.
    x, logits = inputs_for(experts, sum(TOKENS))
    words, table = torch.randperm(len(x)).int(), torch.rand(len(x), 4).topk(2).indices.int()
    routing = {"scoring_func": "sqrtsoftplus", "hash_indices_table": table} if hashed else {}
    layer = loaded_layer(kind, experts, prefix=f"{kind}.{hashed}.experts", **routing)
    assert type(layer.routed_experts.quant_method).__name__ == "OctomoeMethod"

    ids, weights = om.Router(2)(logits)
    if hashed:
        weights, ids = weigh_hashed(logits, table[words])
    expected, context = om.reference(experts, x, ids, weights), {}
    if config.parallel_config.data_parallel_size > 1:
        x, logits, words, expected = (t.split(TOKENS)[rank] for t in (x, logits, words, expected))
        context = {"num_tokens": len(x), "num_tokens_across_dp": torch.tensor(TOKENS)}
    with set_forward_context(None, config, **context):
        assert row_errors(layer(x, logits, input_ids=words), expected).max() < 0.01


def main(mode, rank, store):
    os.environ["RANK"] = str(rank)
    load_general_plugins()
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
    cpu_router.hash_topk_cpu = weigh_hashed
    config = VllmConfig()
    config.parallel_config = parallel = ParallelConfig(
        distributed_executor_backend="external_launcher", is_moe_model=True, **MODES[mode]
    )
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(2, rank, f"file://{store}", rank, "gloo")
        distributed.initialize_model_parallel(parallel.tensor_parallel_size)
        init_workspace_manager(torch.device("cpu"))
        for kind in ("fp8 block", "mxfp4", "compressed int4"):
            for hashed in (False, True):
                check(config, rank, kind, hashed)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
