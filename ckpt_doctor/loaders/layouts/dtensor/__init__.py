"""FSDP state saved as one torch file for each rank."""
