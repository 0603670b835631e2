"""Holds the bytes of KV. Only this package knows how they are laid out in memory."""
