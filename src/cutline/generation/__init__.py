"""Beam search, logits processors, out-of-distribution scoring and rescoring."""
