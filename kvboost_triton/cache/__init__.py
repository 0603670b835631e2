"""Knows which KV is cached, and in which pages and tiers."""
