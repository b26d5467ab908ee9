"""`caption`: from input images to written captions."""
