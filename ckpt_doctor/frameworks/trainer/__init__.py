"""What is known of the folders that the Trainer of transformers writes."""
