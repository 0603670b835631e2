"""Approximate reuse: takes cached text from other positions, and recomputes a part of it."""
