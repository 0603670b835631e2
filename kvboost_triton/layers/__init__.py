"""Holds the modules and forward functions that the engine puts inside a transformers model."""
