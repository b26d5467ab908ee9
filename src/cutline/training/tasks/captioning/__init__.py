"""Training a caption decoder."""
