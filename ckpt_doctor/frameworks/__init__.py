"""The programs that will open a checkpoint: the libraries that load a model, and the loops that resume a save."""
