"""Machine translation of English captions and keywords."""
