"""What runs once, at load."""
