"""What a checkpoint holds, as inert values."""
