"""`instep plan`: what fits on which devices, found without a training run."""
