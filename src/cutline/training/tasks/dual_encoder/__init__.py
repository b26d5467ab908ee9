"""Training the dual encoder: the recipe `match`."""
