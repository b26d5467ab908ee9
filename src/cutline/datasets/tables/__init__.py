"""Parses annotation files into tables, and tables into samples."""
