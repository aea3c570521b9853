"""From the names that a checkpoint has to those of another program. Rules are data, and `rules` interprets them."""
