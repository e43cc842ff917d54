"""One TIFF file, whose pages are the dataset."""

from pathlib import Path

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.image_files import load_image_files
from ksd_tf.data.listing import create_file_entry


def read_tiff_stack(path: Path, config: LoadConfig) -> ImageDataset:
    """Read every page of the file `path`."""
    return load_image_files(path, [create_file_entry(path)], config)
