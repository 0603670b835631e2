"""An OpenAI-compatible HTTP server. It uses the public engine only."""
