"""Imports and exports Hugging Face's Decision Transformer checkpoints."""
