"""Reads and checks the text and the chat templates that a user gives. It imports nothing that is slow to load."""
