"""torch's distributed checkpoints."""
