"""Publishing to Hugging Face: what a Space is made of, and the upload."""
