"""The types that every layer shares, and reading and writing their bytes."""
