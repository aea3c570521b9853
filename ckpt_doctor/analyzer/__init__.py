"""Judges what the loaders read: verdicts, risk, checks, and which checkpoint a path stands for."""
