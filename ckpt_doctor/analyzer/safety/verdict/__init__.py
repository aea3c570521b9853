"""What `torch.load(weights_only=True)` does with a pickle."""
