"""Tensors as recipes of byte ranges, and reading them."""
