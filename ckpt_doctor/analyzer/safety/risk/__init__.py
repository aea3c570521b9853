"""What the names in a pickle could do if it were loaded without restrictions."""
