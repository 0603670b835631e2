"""Who runs, and when."""
