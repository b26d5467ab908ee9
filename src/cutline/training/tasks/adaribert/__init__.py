"""Training AdariBert."""
