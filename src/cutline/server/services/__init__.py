"""The server's logic, independent of HTTP: the collection under review and the models that process it."""
