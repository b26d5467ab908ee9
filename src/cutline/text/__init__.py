"""Tokenizers, text encoders, language models and paraphrases."""
