"""DeepSpeed's tag folders, at every ZeRO stage."""
