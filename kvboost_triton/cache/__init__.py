"""Pages, chunks, matching, eviction and tiers. Knows no model."""
