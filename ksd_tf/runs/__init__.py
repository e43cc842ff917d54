"""The run directory and its checkpoints. Nothing here imports TensorFlow."""
