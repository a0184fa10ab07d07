"""A FlashInfer-Bench solution for DeepSeek-V3's experts, with its check and its packer."""
