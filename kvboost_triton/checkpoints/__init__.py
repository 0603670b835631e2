"""Reads quantised weights from safetensors and GGUF files."""
