"""Pickle bytes to inert nodes and back. Knows nothing of torch."""
