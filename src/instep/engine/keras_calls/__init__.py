"""Make a Keras layer, loss or metric behave inside `strategy.run` as it does on the global batch."""
