"""Running other libraries' models on octomoe."""

from octomoe.integrations import transformers

__all__ = ["transformers"]
