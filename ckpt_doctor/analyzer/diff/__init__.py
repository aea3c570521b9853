"""Comparing two sets of weights."""
