"""AdariBert: BERT over a text and image patches."""
