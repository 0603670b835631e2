"""Decides which requests run in each step, and takes them from submission to their result. Start at scheduler.py."""
