"""A built-in vocabulary of visual concepts, and their probabilities in an image."""
