"""TensorFlow's older spellings, and its estimators."""
