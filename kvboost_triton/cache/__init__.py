"""Pages, chunks, matching and eviction. Knows no model."""
