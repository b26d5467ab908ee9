"""Tuned baseline implementations for the speed comparison. They run under `worker.py`, and none imports Cutline."""

DEFAULT_CAPTION_MODEL, ENCODER = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/siglip2-base-patch16-224"
PROMPT = "Provide a one-sentence caption for the provided image."
