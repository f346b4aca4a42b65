"""`instep plan`: what fits on which devices and how fast it is, found without a training run."""
