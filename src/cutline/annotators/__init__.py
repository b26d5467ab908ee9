"""Annotators, which compute output fields other than the caption."""
