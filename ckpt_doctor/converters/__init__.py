"""Select, plan, stream and commit."""
