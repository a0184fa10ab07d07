"""A whole model generating in vLLM, on octomoe and on the engine's own back end."""
