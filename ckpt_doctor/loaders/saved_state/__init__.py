"""Reading the output of `convert --with-state`."""
