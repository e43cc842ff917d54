"""Datasets as uint8 image arrays. Only `readers.tfds` and `pipeline` need TensorFlow."""
