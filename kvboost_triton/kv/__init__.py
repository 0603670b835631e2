"""The bytes of KV. Only this package knows how they lie in memory."""
