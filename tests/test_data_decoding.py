"""From one image file to pixels: formats, color, depth, stacks and alpha."""

import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from ksd_tf.config.image_spec import ImageSpec
from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data import limits
from ksd_tf.data.datasets import locate_dataset, read_images
from ksd_tf.errors import DataError
from ksd_tf.image_grid import composite_alpha, convert_channels, make_grid, make_pair_grid
from tests.data_helpers import encode_image, load, make_images, write_files, write_images
from tests.helpers import make_smooth_images

IMAGE = make_smooth_images(1, 32)[0]
RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32)
RAMP_LEVELS = RAMP[..., None] * 255


def decode(content, **settings):
    return load(write_files({"image.png": content}), **settings)[:].astype(int)


def encode_tiff(samples, **options):
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()


@pytest.mark.parametrize("name", ["PNG", "BMP", "TIFF", "JPEG", "WEBP", "GIF", "AVIF", "HEIF"])
def test_format_is_detected_by_content(name):
    pillow_heif.register_heif_opener()
    content = encode_image(IMAGE, name, **({} if name == "TIFF" else {"quality": 95}))
    tolerance = 0 if name in ("PNG", "BMP", "TIFF") else 8
    assert np.abs(decode(content)[0] - IMAGE).mean() <= tolerance


@pytest.mark.parametrize("name", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, name):
    upright = make_images(1, 32, 48)[0]
    stored = [
        upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1], upright.swapaxes(0, 1),
        np.rot90(upright), np.rot90(upright, 2).swapaxes(0, 1), np.rot90(upright, -1),
    ][orientation - 1]  # fmt: skip
    (exif := Image.Exif())[274] = orientation
    dataset = load(write_files({"a.png": encode_image(stored, name, exif=exif)}))
    np.testing.assert_array_equal(dataset[0], upright)
    assert dataset.cropped_fraction == 0


def test_exif_orientation_of_a_jpeg_is_applied():
    (exif := Image.Exif())[274] = 6
    content = encode_image(np.rot90(IMAGE), "JPEG", exif=exif, quality=95)
    assert np.abs(decode(content)[0] - IMAGE).mean() < 8


@pytest.mark.parametrize(
    ("mode", "name"),
    [("CMYK", "TIFF"), ("YCbCr", "TIFF"), ("1", "TIFF"), ("P", "TIFF"), ("P", "BMP"), ("P", "PNG"),
     ("1", "PNG"), ("LA", "PNG")],
)  # fmt: skip
def test_color_modes_match_pillow(mode, name):
    content = encode_image(Image.fromarray(IMAGE).convert(mode), name)
    expected = Image.open(io.BytesIO(content)).convert("RGB")
    np.testing.assert_array_equal(decode(content, channels=3)[0], expected)


@pytest.mark.parametrize("mode", ["P", "L", "RGB"])
def test_png_transparency_chunk_becomes_alpha(mode):
    image = Image.fromarray(IMAGE).quantize(4).convert(mode)
    content = encode_image(image, transparency=image.getpixel((0, 0)))
    expected = np.array(Image.open(io.BytesIO(content)).convert("RGBA"))
    expected[expected[..., 3] == 0] = 0
    np.testing.assert_array_equal(decode(content)[0], expected)


def test_png_gamma_and_trailing_bytes_are_ignored():
    (metadata := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", 100_000))
    np.testing.assert_array_equal(decode(encode_image(IMAGE, pnginfo=metadata) + b"x"), [IMAGE])
    np.testing.assert_array_equal(decode(encode_image(IMAGE)[:-12]), [IMAGE])  # no IEND


@pytest.mark.parametrize("name", ["PNG", "TIFF"])
def test_color_profile_is_applied(name):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    content = encode_image(IMAGE[..., ::-1], name, icc_profile=swapped)
    np.testing.assert_allclose(decode(content)[0], IMAGE, atol=1)


DEEP_RAMPS = {
    "png_12_in_16": lambda: encode_image((RAMP * 4095).astype("u2")),
    "png_rgb_10_in_16": lambda: imagecodecs.png_encode(np.dstack([RAMP * 1023] * 3).astype("u2")),
    "tiff_packed_12": lambda: encode_tiff((RAMP * 4095).astype("u2"), bitspersample=12),
    "tiff_big_endian": lambda: encode_tiff((RAMP * 9000 + 500).astype("u2"), byteorder=">"),
    "tiff_lzw": lambda: encode_tiff((RAMP * 65535).astype("u2"), compression="lzw"),
    "tiff_int32": lambda: encode_tiff(np.rint(RAMP * 255).astype("i4")),
    "tiff_int8": lambda: encode_tiff(np.rint(RAMP * 255 - 128).astype("i1")),
    "tiff_signed": lambda: encode_tiff((RAMP * 3000 - 1024).astype("i2")),
    "tiff_float16": lambda: encode_tiff(RAMP.astype("f2")),
    "tiff_small_floats": lambda: encode_tiff((RAMP * 1e-3).astype("f4")),
    "tiff_float64": lambda: encode_tiff(RAMP * 255, bigtiff=True),
    "white_is_zero": lambda: encode_tiff(((1 - RAMP) * 4095).astype("u2"), photometric=0),
    "white_is_zero_8": lambda: encode_tiff(np.rint(255 - RAMP * 255).astype("u1"), photometric=0),
    "white_is_zero_float": lambda: encode_tiff((1 - RAMP).astype("f4"), photometric=0),
}


@pytest.mark.parametrize("name", DEEP_RAMPS)
def test_deep_ramp_uses_the_full_range(name):
    np.testing.assert_allclose(decode(DEEP_RAMPS[name]())[0], RAMP_LEVELS, atol=1)


def test_one_window_serves_the_whole_dataset_and_is_stored():
    def write_ramp(name, peak):
        write_files({name: (RAMP * peak).astype("u2")})

    write_ramp("a.png", 1000)
    write_ramp("b.png", 4000)
    write_files({"c.png": np.full((32, 32), 77, np.uint8)})
    dataset = load("set")
    assert dataset[:].max(axis=(1, 2, 3)).tolist() == [64, 255, 77]
    assert dataset.preprocessing.intensity_range == (0, 4000)

    write_ramp("d.png", 8000)
    assert load("set")[:].max(axis=(1, 2, 3)).tolist() == [32, 128, 77, 255]
    stored = LoadConfig.from_dict(dataset.preprocessing.model_dump())
    np.testing.assert_array_equal(locate_dataset("set").load(stored)[:3], dataset[:])
    assert load("set", intensity_window="0,2000")[0].max() == 128

    other = write_files({"a.png": (RAMP * 2000).astype("u2")}, "other")
    assert locate_dataset(other).load(stored.for_other_dataset())[0].max() == 128


def test_hot_pixels_and_nan_do_not_darken_the_images():
    samples = (RAMP * 1000).astype("u2")
    samples[5, 5] = 65535
    assert np.abs(decode(encode_image(samples))[0] - RAMP_LEVELS).mean() < 8
    samples = (RAMP * 1000).astype("f4")
    samples[16, :4] = np.nan
    expected = np.where(np.isnan(samples)[..., None], 0, RAMP_LEVELS)
    np.testing.assert_allclose(decode(encode_tiff(samples))[0], expected, atol=1)


def test_one_saturated_file_does_not_darken_the_dataset():
    files = {f"{index:03}.png": (RAMP * 1000).astype("u2") for index in range(100)}
    dataset = load(write_files(files | {"saturated.png": np.full((32, 32), 65535, "u2")}))
    assert np.abs(dataset[0] - RAMP_LEVELS).mean() < 8


def test_mixed_float_and_integer_files_are_ambiguous():
    files = {"a.tif": encode_tiff(RAMP.astype("f4")), "b.png": (RAMP * 4095).astype("u2")}
    with pytest.raises(DataError, match="--intensity-window"):
        load(write_files(files))


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "zlib"}, {"imagej": True, "truncate": True}, {"ome": True},
     {"metadata": None}],
    ids=str,
)  # fmt: skip
def test_every_page_of_a_stack_is_an_image(options):
    pages = make_images(40, channels=1)
    write_files({"cat/a.tif": encode_tiff(pages[..., 0], **options), "dog/b.png": pages[0]})
    dataset = load("set")
    np.testing.assert_array_equal(dataset[:40], pages)
    assert np.bincount(dataset.labels).tolist() == [40, 1]
    np.testing.assert_array_equal(load("set/cat/a.tif")[:], pages)


def test_stack_of_palette_or_deep_pages():
    pages = [Image.fromarray(image).quantize() for image in make_images(20)]
    content = encode_image(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    np.testing.assert_array_equal(decode(content), [page.convert("RGB") for page in pages])
    gains = np.linspace(0, 1, 20)[:, None, None]
    actual = decode(encode_tiff((gains * RAMP * 4095).astype("u2")))
    np.testing.assert_allclose(actual, gains[..., None] * RAMP_LEVELS, atol=1)


@pytest.mark.parametrize("channel_count", [2, 3])
@pytest.mark.parametrize("flavor", ["imagej", "ome"])
def test_hyperstack_channels_become_colors(flavor, channel_count):
    images = make_images(6)
    images[..., channel_count:] = 0
    planes = images[..., :channel_count].transpose(0, 3, 1, 2)
    options = {flavor: True, "photometric": "minisblack", "metadata": {"axes": "ZCYX"}}
    np.testing.assert_array_equal(decode(encode_tiff(planes, **options)), images)


def test_planar_tiff_without_its_thumbnail():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(IMAGE.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
        writer.write(IMAGE[::4, ::4], subfiletype=1)
    np.testing.assert_array_equal(decode(file.getvalue()), [IMAGE])


def test_ome_references_to_other_files_are_not_followed():
    inside, outside = make_images(2, channels=1)
    references = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{name}">urn:uuid:{z}</UUID>'
        "</TiffData>"
        for z, name in enumerate(["a.ome.tif", "../b.ome.tif"])
    )
    for index, (path, image) in enumerate([("set/a.ome.tif", inside), ("b.ome.tif", outside)]):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{index}"><Image><Pixels Type="uint8" '
            'DimensionOrder="XYZCT" SizeX="16" SizeY="16" SizeZ="2" SizeC="1" SizeT="1">'
            f'<Channel SamplesPerPixel="1"/>{references}</Pixels></Image></OME>'
        )
        write_files({path: encode_tiff(image[..., 0], description=xml, metadata=None)}, ".")
    assert tifffile.imread("set/a.ome.tif").shape == (2, 16, 16)
    np.testing.assert_array_equal(load("set")[:], [inside])


@pytest.mark.parametrize("options", [{"imagej": True}, {"compression": "zlib"}, {}], ids=str)
def test_truncated_stack_is_skipped_whole(options):
    content = encode_tiff(make_images(40, channels=1)[..., 0], **options)
    images = write_images("a.png c.png")
    dataset = load(write_files({"b.tif": content[:8000]}))
    assert list(dataset.skipped) == ["b.tif"]
    np.testing.assert_array_equal(dataset[:], images)


def make_sprites(hidden_color):
    sprites = make_images(4, 40, 40, 4)
    sprites[..., 3] = 0
    sprites[:, 8:30, 8:30, 3] = 255
    sprites[sprites[..., 3] == 0] = (*hidden_color, 0)
    return sprites


@pytest.mark.parametrize("resolution", [16, 64])
def test_hidden_colors_have_no_effect(resolution):
    datasets = []
    for name, color in {"red": (255, 0, 0), "green": (0, 255, 0)}.items():
        files = {f"{index}.png": image for index, image in enumerate(make_sprites(color))}
        datasets.append(load(write_files(files, name), resolution=resolution))
        datasets.append(load(make_sprites(color), resolution=resolution))
    assert {dataset.channels for dataset in datasets} == {4}
    assert len({dataset.fingerprint() for dataset in datasets}) == 1
    assert not datasets[0][:][:, 0, 0].any()


def test_deep_and_premultiplied_alpha():
    expected = np.dstack([IMAGE, np.full((32, 32), 204, np.uint8)])
    content = imagecodecs.png_encode(expected.astype("u2") * 257)
    np.testing.assert_array_equal(decode(content, intensity_window="0,65535")[0], expected)
    premultiplied = np.rint(expected * [0.8, 0.8, 0.8, 1]).astype("u1")
    content = encode_tiff(premultiplied, photometric="rgb", extrasamples=["assocalpha"])
    np.testing.assert_allclose(decode(content)[0], expected, atol=1)


def test_rare_or_opaque_alpha_gives_rgb():
    images = make_images(12, channels=4)
    images[..., 3] = 255
    assert load(write_files({f"{i:02}.png": x for i, x in enumerate(images)})).channels == 3
    images[11, ..., 3] = 51
    dataset = load(write_files({"11.png": images[11]}))
    np.testing.assert_array_equal(dataset[:11], images[:11, ..., :3])
    np.testing.assert_allclose(dataset[11], 0.2 * images[11, ..., :3] + 0.8 * 255, atol=0.51)
    np.testing.assert_array_equal(load("set", channels=4)[:], images)


def test_channel_conversion_matches_pillow():
    rgba = make_images(1, 64, 64, 4)[0]
    over_white = Image.alpha_composite(Image.new("RGBA", (64, 64), "white"), Image.fromarray(rgba))
    np.testing.assert_allclose(composite_alpha(rgba), over_white.convert("RGB"), atol=1)
    image = Image.fromarray(IMAGE)
    np.testing.assert_array_equal(convert_channels(IMAGE, 1)[..., 0], image.convert("L"))
    np.testing.assert_array_equal(load(IMAGE[None], channels=1)[0][..., 0], image.convert("L"))
    np.testing.assert_array_equal(load(IMAGE[None], channels=4)[0], image.convert("RGBA"))
    assert load(IMAGE[None, ..., :1], channels=3).spec == (32, 32, 3)


def test_grids_of_non_square_rgba_images():
    images = make_images(3, 16, 32, 4)
    grid = make_grid(images)
    assert grid.shape == (34, 66, 4) and not grid[16:, 32:].any()
    np.testing.assert_array_equal(grid[18:, :32], images[2])
    pair = make_pair_grid(images[:1], images[:1, ..., :1])
    assert pair.shape == (16, 64, 4) and (pair[:, 32:, 3] == 255).all()


def test_read_images_matches_the_run_and_does_not_crop_its_samples():
    write_files({"large.png": make_images(1, 80, 64)[0]})
    dataset = load("set", resolution=32, crop=0.5)
    config, spec = dataset.preprocessing, ImageSpec(32, 32, 4)
    np.testing.assert_array_equal(read_images("set/large.png", config, dataset.spec), dataset[:])
    write_files({"sample.png": IMAGE, "notes.png": "text"})
    for source in ("set/sample.png", IMAGE):
        np.testing.assert_array_equal(read_images(source, config, spec)[..., :3], [IMAGE])
    with pytest.raises(DataError, match=r"notes\.png: it is corrupt"):
        read_images("set/notes.png", config, spec)


def test_pixel_limit_covers_png_and_tiff(monkeypatch):
    write_images("a.png b.png huge.png")
    content = bytearray(Path("set/huge.png").read_bytes())
    content[16:24] = struct.pack(">II", 20_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    assert "300 megapixels" in load(write_files({"huge.png": content})).skipped["huge.png"]
    monkeypatch.setattr(limits, "MAX_PIXELS", 1000)
    assert "megapixels" in load(write_files({"a.tif": encode_tiff(RAMP)})).skipped["a.tif"]


def test_importing_and_loading_leave_pillow_limit_unchanged():
    write_images("a.png")
    code = """
from PIL import Image
limit = Image.MAX_IMAGE_PIXELS
import ksd_tf, sys
assert ksd_tf.inspect_data("set")["count"] == 1
assert Image.MAX_IMAGE_PIXELS == limit and "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
