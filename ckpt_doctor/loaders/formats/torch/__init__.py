"""The formats that `torch.save` has written."""
