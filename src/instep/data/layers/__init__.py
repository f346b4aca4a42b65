"""Keras layers that would otherwise need TensorFlow."""
