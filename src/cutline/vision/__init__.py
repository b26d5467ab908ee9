"""Image encoders, regions, patches, object detectors and the feature store."""
