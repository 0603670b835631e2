"""Strings and tokens."""
