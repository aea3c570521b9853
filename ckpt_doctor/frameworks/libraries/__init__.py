"""Who will open a model. Each library is one module and one row in `registry`."""
