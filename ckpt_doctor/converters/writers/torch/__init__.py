"""Writing torch files."""
