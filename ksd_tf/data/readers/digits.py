"""scikit-learn's handwritten digits, which need no download."""

import numpy as np

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.named_arrays import load_named_arrays

MAX_LEVEL = 16


def read_digits(config: LoadConfig) -> ImageDataset:
    """Read the 1,797 images of 8 x 8 pixels."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * 255 / MAX_LEVEL).astype(np.uint8)
    return load_named_arrays({"images": images, "labels": digits.target}, config, "digits")
