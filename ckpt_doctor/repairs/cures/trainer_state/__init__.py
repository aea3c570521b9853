"""Rebuilding and mending `trainer_state.json`."""
