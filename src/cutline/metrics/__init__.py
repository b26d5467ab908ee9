"""Caption, retrieval and detection metrics, and their statistics."""
