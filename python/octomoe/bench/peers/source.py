"""Running a few functions of a package's source file without importing the package.

A serving engine imports only beside its own build of PyTorch and hundreds of other packages, but
its Triton kernel needs none of them.
"""

import __future__

import ast
import importlib.util
import logging
import types
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any


class _Quiet(logging.Logger):
    info_once = warning_once = logging.Logger.debug


def load(package: str, file: str, names: Collection[str], stand_ins: Mapping[str, object]) -> Any:
    """A module with the file's functions `names`, and its imports from outside the package."""
    spec = importlib.util.find_spec(package)
    assert spec is not None
    assert spec.submodule_search_locations is not None
    path = Path(spec.submodule_search_locations[0], file)

    def is_wanted(node: ast.stmt) -> bool:
        if isinstance(node, ast.Import | ast.ImportFrom):
            source = getattr(node, "module", None) or node.names[0].name
            return source.split(".")[0] != package
        return isinstance(node, ast.FunctionDef) and node.name in names

    tree = ast.Module(list(filter(is_wanted, ast.parse(path.read_bytes()).body)), [])
    module = types.ModuleType(path.stem)
    vars(module).update(stand_ins, __file__=str(path), logger=_Quiet(package, logging.ERROR))
    exec(compile(tree, path, "exec", __future__.annotations.compiler_flag), vars(module))
    if missing := set(names) - vars(module).keys():
        raise ImportError(f"{path} has no {', '.join(sorted(missing))}.")
    return module
