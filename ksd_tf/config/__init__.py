"""Settings, presets and names. Nothing here imports TensorFlow."""
