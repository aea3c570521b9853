"""What `show` tells of a checkpoint."""
