"""Turns a model into a `Runner`, once, at load. Start reading at `prepare`."""
