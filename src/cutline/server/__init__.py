"""`cutline serve`: the HTTP API and the web app, built on the Python API."""
