"""Resolution, cropping, padding and pixel art."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ksd_tf.config.preprocessing import PreprocessingConfig
from ksd_tf.errors import SettingsError
from tests.data_helpers import load, make_images, write_files


def make_pixel_art(height, width, channels=3):
    palette = make_images(1, 1, 6, channels)[0, 0]
    palette[:, 3:] = 255
    palette[0, :] = 0
    return palette[make_images(3, height, width, 1)[..., 0] % 6]


def write_dataset(images):
    return write_files({f"{index}.png": image for index, image in enumerate(images)})


@pytest.mark.parametrize(
    ("value", "expected"), [("64", 64), ("192X128", "192x128"), ("48x48", 48), (1024, 1024)]
)
def test_resolution_is_normalized(value, expected):
    assert PreprocessingConfig.from_dict({"resolution": value}).resolution == expected


@pytest.mark.parametrize(
    "values",
    [{"resolution": value} for value in (0, 100, 1040, "64x", "64x40", "-16", 32.5)]
    + [{"intensity_window": value} for value in ("5", "9,1", "0,inf", "a,b", [1, 2, 3])]
    + [{"channels": 2}, {"resize_mode": "stretch"}],
    ids=str,
)
def test_invalid_setting_is_named(values):
    with pytest.raises(SettingsError, match=next(iter(values))):
        PreprocessingConfig.from_dict(values)


@pytest.mark.parametrize(
    ("height", "width", "expected"),
    [(8, 8, 16), (28, 28, 32), (30, 50, 32), (100, 100, 64), (96, 128, 64), (48, 48, 48),
     (32, 64, "64x32")],
)  # fmt: skip
def test_automatic_resolution(height, width, expected):
    images = make_images(2, height, width)
    assert load(images).resolution == load(write_dataset(images)).resolution == expected


def test_digits_and_mnist_shapes():
    assert load("digits")[:].shape == (1797, 16, 16, 1)
    gray = make_images(2, 28, 28, 1)
    np.savez("mnist.npz", images=np.asfortranarray(gray.repeat(3, axis=-1)))
    expected = np.pad(gray, [(0, 0), (2, 2), (2, 2), (0, 0)])
    np.testing.assert_array_equal(load("mnist.npz")[:], expected)


def test_reduction_is_antialiased():
    stripes = np.tile(np.uint8([0, 255]), (1, 120, 60))
    assert np.abs(load(stripes, resolution=16)[0] - 127.5).max() < 8


def test_crop_keeps_the_center_and_reports_its_loss():
    image = make_images(1, 96, 192)
    dataset = load(write_dataset(image), resolution="48x32")
    expected = Image.fromarray(image[0]).resize((48, 32), box=(24, 0, 168, 96))
    np.testing.assert_array_equal(dataset[0], expected)
    assert (dataset.cropped_fraction, dataset.source_size) == (0.25, (192, 96))
    assert load("set", resolution="64x32", crop=0.5).cropped_fraction == 0.75


def test_crop_at_native_scale_does_not_interpolate():
    images = make_images(2, 32, 35)
    np.testing.assert_array_equal(load(write_dataset(images))[:], images[:, :, 1:33])


@pytest.mark.parametrize("channels", [3, 4])
def test_pad_keeps_the_whole_image(channels):
    image = make_images(1, 48, 96, channels)
    dataset = load(write_dataset(image), resolution=32, resize_mode="pad")
    np.testing.assert_array_equal(dataset[0][8:24], Image.fromarray(image[0]).resize((32, 16)))
    assert not dataset[0][:8].any() and not dataset[0][24:].any()
    assert dataset.cropped_fraction == 0


@given(
    st.integers(1, 150), st.integers(1, 150), st.integers(1, 7), st.integers(1, 7),
    st.sampled_from(["crop", "pad"]), st.floats(0.05, 1), st.booleans(),
)  # fmt: skip
def test_any_size_gives_the_requested_shape(height, width, rows, columns, mode, crop, pixel_art):
    images = np.full((1, height, width, 3), (9, 99, 199), np.uint8)
    settings = {"resize_mode": mode, "crop": crop, "pixel_art": pixel_art, "array_layout": "NHWC"}
    image = load(images, resolution=f"{16 * columns}x{16 * rows}", **settings)[0]
    assert image.shape == (16 * rows, 16 * columns, 3)
    assert (image == (9, 99, 199)).all(axis=-1).any()


@pytest.mark.parametrize(("height", "width"), [(16, 16), (48, 48), (96, 96), (32, 80)])
def test_pixel_art_keeps_its_native_size(height, width):
    sprites = make_pixel_art(height, width, 4)
    np.testing.assert_array_equal(load(write_dataset(sprites))[:], sprites)
    np.testing.assert_array_equal(load(sprites)[:], sprites)


def test_pixel_art_is_padded_and_repeated():
    sprites = make_pixel_art(30, 40, 4)
    expected = np.pad(sprites, [(0, 0), (1, 1), (4, 4), (0, 0)])
    np.testing.assert_array_equal(load(write_dataset(sprites))[:], expected)
    doubled = expected.repeat(2, axis=1).repeat(2, axis=2)
    np.testing.assert_array_equal(load("set", resolution="96x64")[:], doubled)
    interpolated = load("set", resolution="96x64", pixel_art=False)[:]
    assert len(np.unique(interpolated.reshape(-1, 4), axis=0)) > 100
