"""Decoding images to arrays in worker processes."""
