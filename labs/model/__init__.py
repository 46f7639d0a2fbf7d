"""GPT on megatron-core's HybridModel. Imported inside ranks only."""
