"""The checks that the libraries share, or that are too long to stand beside their row."""
