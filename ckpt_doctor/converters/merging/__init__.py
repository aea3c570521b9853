"""Adding a LoRA adapter to the weights of its base model."""
