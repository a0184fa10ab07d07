"""transformers' models on octomoe: `register()` for its experts registry, or `patch(model)`."""

from octomoe.integrations.transformers.patching import patch
from octomoe.integrations.transformers.registry import register

__all__ = ["patch", "register"]
