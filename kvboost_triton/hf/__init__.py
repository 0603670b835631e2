"""Holds what the engine knows of transformers and the Hugging Face Hub."""
