"""One cure per finding code, and applying them safely."""
