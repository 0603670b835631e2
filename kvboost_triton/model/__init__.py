"""Loading a Hugging Face model and running it on paged attention. Knows no cache index."""
