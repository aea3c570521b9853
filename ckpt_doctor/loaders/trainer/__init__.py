"""The files that Trainer writes beside the weights, and its log."""
