"""One module for each command, joining the other packages. These are the Python API.

They import TensorFlow late, so that bad input is rejected before it loads.
"""
