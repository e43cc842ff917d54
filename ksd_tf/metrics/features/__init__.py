"""Networks that turn images into features. Each is a function of images and weights."""
