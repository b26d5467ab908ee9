"""`--fill`: writes captions to one column in a copy of a table."""
