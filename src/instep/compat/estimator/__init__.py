"""TensorFlow's estimators, for Keras models."""
