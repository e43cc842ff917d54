"""Adversarial losses on discriminator outputs of shape (B, d)."""

from ksd_tf.losses.adversarial import stein
from ksd_tf.losses.factory import create_loss, get
from ksd_tf.losses.loss import Loss

__all__ = ["Loss", "create_loss", "get", "stein"]
