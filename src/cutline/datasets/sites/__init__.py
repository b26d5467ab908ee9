"""Websites: the images that HTML and Markdown pages display, and their alt text."""
