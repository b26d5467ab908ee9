"""Devices, inference sessions, executors, model downloads and the model directory format."""
