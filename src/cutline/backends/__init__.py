"""Caption backends: the interface, the registry that selects one for a model name, and the implementations."""
