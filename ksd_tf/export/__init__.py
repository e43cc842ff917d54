"""Generators as SavedModel, ONNX and LiteRT."""
