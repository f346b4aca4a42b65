"""The `instep` command. It imports JAX and Keras only when it trains."""
