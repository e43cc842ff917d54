"""The built-in architectures: one module each, with `build_generator` and `build_discriminator`.

Layer names key the weights in checkpoints. Stage 0 is the innermost, at the lowest resolution.
"""
