"""Prints what the named, installed packages require, less what the tests do not import here.

The engines pin compiled packages that are large, and that not every index has.
"""

import shutil
import sys
from importlib.metadata import requires

#: Beginnings of names.
FOR_A_GPU = ("flashinfer", "humming-", "nccl", "nvshmem", "quack-", "sgl-", "sglang-", "tml-")

if __name__ == "__main__":
    unused = () if shutil.which("nvidia-smi") else FOR_A_GPU
    for package in sys.argv[1:]:
        for requirement in requires(package.partition("==")[0]):
            if "extra ==" not in requirement and not requirement.startswith(unused):
                print(requirement)
