"""SmolVLM's language model and its LoRA adapters."""
