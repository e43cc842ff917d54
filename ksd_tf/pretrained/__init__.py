"""Pretrained weights, and the network code that metrics and discriminators share."""
