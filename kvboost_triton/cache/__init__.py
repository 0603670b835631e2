"""Which text is where."""
