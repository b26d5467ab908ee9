"""One module or package for each task that a recipe can name."""
