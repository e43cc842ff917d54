"""The Keras callbacks that `train` adds to its `Trainer`: one job each."""
