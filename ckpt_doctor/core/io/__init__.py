"""Sources of bytes, folders of them, and atomic output."""
