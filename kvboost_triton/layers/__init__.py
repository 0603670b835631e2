"""Our modules inside the transformers model."""
