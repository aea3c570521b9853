"""The code that makes `torch.load` accept a file."""
