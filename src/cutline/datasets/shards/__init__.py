"""Training shards: WebDataset archives, and Parquet files with image bytes, read as streams."""
