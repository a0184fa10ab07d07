"""transformers' models on octomoe: `from_pretrained(name)`, `patch(model)` or `register()`."""

from octomoe.integrations.transformers.patching import patch
from octomoe.integrations.transformers.pretrained import from_pretrained
from octomoe.integrations.transformers.registry import register

__all__ = ["from_pretrained", "patch", "register"]
