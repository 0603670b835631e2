"""Serves OpenAI's and Anthropic's HTTP APIs. It uses only the engine's public names."""
