"""Image retrieval over a directory: listing, vector index, queries and reranking."""
