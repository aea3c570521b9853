"""One module for each command: its flags, its call and its exit code."""
