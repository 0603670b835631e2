"""Puts the parts of an engine together, and keeps them in step with the model."""
