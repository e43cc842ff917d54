"""Builders of small datasets. They use no code of the package but `load`."""

import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image


def load(source, **settings):
    from ksd_tf.config.preprocessing import PreprocessingConfig
    from ksd_tf.data.datasets import locate_dataset

    located = locate_dataset(source)
    return located.load(PreprocessingConfig.from_dict(settings))


def make_images(count, height=16, width=16, channels=3, seed=0):
    """Return noise that is the same with every NumPy version."""
    return np.random.RandomState(seed).randint(0, 256, (count, height, width, channels), np.uint8)


def encode_image(image, image_format="PNG", **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def write_files(files, directory="set"):
    """Write text, bytes or an image array for each relative path."""
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_to_bytes(content))
    return directory


def write_images(names, directory="set"):
    """Write a different PNG for each name, and return the images."""
    names = names.split() if isinstance(names, str) else names
    images = make_images(len(names))
    write_files(dict(zip(names, images, strict=True)), directory)
    return images


def write_tar(path, files, mode="w", links=()):
    """`links` holds (name, target, tarfile type)."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            member, data = tarfile.TarInfo(name), _to_bytes(content)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for name, target, link_type in links:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = link_type, target
            archive.addfile(member)
    return path


def get_classes(dataset):
    assert dataset.labels is not None, dataset.label_error
    return [dataset.class_names[label] for label in dataset.labels]


def _to_bytes(content):
    if isinstance(content, np.ndarray):
        return encode_image(content)
    return content.encode() if isinstance(content, str) else content
