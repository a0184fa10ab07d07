"""Timing the layer against the hardware's limit and against PyTorch."""
