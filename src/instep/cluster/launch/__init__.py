"""Start workers on this machine and supervise them. Nothing here imports JAX or Keras."""
