"""Optical character recognition with the PP-OCR detection and recognition networks."""
