"""Measures of sample quality. Only `features` needs TensorFlow."""
