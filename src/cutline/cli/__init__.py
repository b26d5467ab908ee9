"""The command line, a thin layer over the Python API with one module per command."""
