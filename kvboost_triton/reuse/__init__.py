"""A sequence's KV, taken from the cache and given back to it."""
