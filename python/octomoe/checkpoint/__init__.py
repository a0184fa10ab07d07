"""Hugging Face checkpoints: reading their MoE blocks, and quantising them."""
