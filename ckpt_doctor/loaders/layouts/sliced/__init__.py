"""Layouts in which each rank saved slices of the tensors under their full names."""
