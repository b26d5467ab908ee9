"""Attribution maps, which link each word of a text to regions of an image, and their rendering."""
