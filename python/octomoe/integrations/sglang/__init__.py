"""The SGLang plugin. SGLang calls `register` in each of its processes."""

from octomoe.integrations import _plugins

VARIABLE = "OCTOMOE_SGLANG"


def register() -> None:
    """Does nothing unless `OCTOMOE_SGLANG` is 1."""
    if not _plugins.is_on(VARIABLE):
        return
    with _plugins.importing(VARIABLE, "SGLang 1.0"):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        from octomoe.integrations.sglang.layer import consider

    target = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__"
    HookRegistry.register(target, lambda _, layer, *__, **___: consider(layer), HookType.AFTER)
