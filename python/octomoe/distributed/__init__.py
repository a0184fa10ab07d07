"""One layer over several processes, on `torch.distributed`."""

from octomoe.distributed.expert_parallel import ExpertParallel
from octomoe.distributed.tensor_parallel import TensorParallel

__all__ = ["ExpertParallel", "TensorParallel"]
