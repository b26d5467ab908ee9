"""Data augmentation by paraphrase."""
