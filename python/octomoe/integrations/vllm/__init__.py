"""The vLLM plugin. vLLM calls `register` in each of its processes."""

import os

from octomoe.integrations import _plugins

VARIABLE = "OCTOMOE_VLLM"


def register() -> None:
    """Does nothing unless `OCTOMOE_VLLM` is 1."""
    if not _plugins.is_on(VARIABLE):
        return
    with _plugins.importing(VARIABLE, "vLLM 0.35"):
        from vllm import envs

        from octomoe.integrations.vllm import choice

    # vLLM keys its cache of compiled models by these, and one compiled without us must not be used.
    envs.environment_variables[VARIABLE] = lambda: os.environ.get(VARIABLE)
    choice.install()
