"""The `Caption` result type and its writers: caption files, tables, sidecars and embedded metadata."""
