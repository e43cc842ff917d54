"""Loading and using a trained model. Nothing here imports `training`."""
