"""The SigLIP dual encoder and its trained projections."""
