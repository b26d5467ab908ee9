"""`evaluate`: score a model on a split."""
