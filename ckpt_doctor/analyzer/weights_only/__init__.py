"""What `torch.load(weights_only=True)` does with a file, worked out without running it."""
