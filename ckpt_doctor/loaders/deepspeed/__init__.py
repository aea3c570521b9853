"""DeepSpeed tag folders: every ZeRO stage, MoE and pipeline."""
