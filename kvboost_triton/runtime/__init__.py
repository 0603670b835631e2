"""Requests, the scheduler that runs them, and sampling."""
