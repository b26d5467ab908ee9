"""`train`: fit a recipe to a collection."""
