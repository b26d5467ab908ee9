"""Network architectures: caption decoders, SmolVLM, the SigLIP dual encoder and AdariBert."""
