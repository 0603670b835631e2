"""Finds the fastest tiles for the card at hand."""
