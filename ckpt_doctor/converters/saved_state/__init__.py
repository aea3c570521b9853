"""Writing a whole training state without a pickle, and restoring it."""
