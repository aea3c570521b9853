"""Real torch objects from values, and the real `torch.load`."""
