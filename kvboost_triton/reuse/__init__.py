"""Gives a sequence its KV from the cache, and takes it back. Start at manager.py."""
