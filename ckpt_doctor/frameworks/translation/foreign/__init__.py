"""Trainers that name and fuse a model's tensors in their own way, and the tables that lead to transformers' names."""
