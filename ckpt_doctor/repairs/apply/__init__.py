"""Carrying out cures, in place or into a copy."""
