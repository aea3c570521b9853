"""From a path to the candidates for checkpoints under it."""
