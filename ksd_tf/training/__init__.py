"""The training step, as a Keras model, and the loop that runs it."""
