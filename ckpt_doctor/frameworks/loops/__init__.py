"""Who will resume a save. Each training loop is one module and one row in `registry`."""
