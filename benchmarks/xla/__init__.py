"""Replay the training step under JAX, to measure it on a GPU machine that has no TensorFlow.

`export` needs ksd-tf. The other modules need only JAX, NumPy and Pillow, on Python 3.12 or later.
"""
