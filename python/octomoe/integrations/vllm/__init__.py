"""The vLLM plugin. vLLM calls `register` in each of its processes."""

import logging

from octomoe.integrations import _budget, _plugins

VARIABLE = "OCTOMOE_VLLM"
BACKEND = "octomoe"


def register() -> None:
    """Adds `--moe-backend octomoe`, which `OCTOMOE_VLLM=1` makes the default."""
    by_default = _plugins.is_on(VARIABLE)
    try:
        with _plugins.importing(VARIABLE, "vLLM 0.35 and 0.36"):
            from octomoe.integrations.vllm import choice, switch

            if _budget.gpu_bytes() is not None:
                from octomoe.integrations.vllm import offload

                offload.install()
    except ImportError as error:
        if by_default:
            raise
        # vLLM must still start for those who have not asked for us.
        logger = logging.getLogger("vllm.octomoe")
        logger.warning("This release of vLLM cannot use octomoe: %s", error.__cause__)
        return
    switch.install()
    choice.install()
