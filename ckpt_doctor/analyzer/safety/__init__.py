"""Whether torch loads a pickle, and whether it would be safe to."""
