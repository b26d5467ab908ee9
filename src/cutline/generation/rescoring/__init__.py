"""Rescorers, which add their scores to the caption model's to select among candidate captions."""
