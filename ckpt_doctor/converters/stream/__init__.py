"""Copying tensors into output files in constant memory."""
