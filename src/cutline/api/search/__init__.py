"""`search` and `Library`: find images by text or by example."""
