import json
import shutil
from functools import cache
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence

import ksd_tf
from ksd_tf.config.options.sample import parse_integer_list
from ksd_tf.errors import DataError, OutputError, SettingsError
from ksd_tf.inference.video import VIDEO_FORMATS, write_video
from tests.helpers import make_smooth_images
from tests.serving_helpers import assert_images_close, sample_images

get_explorer = cache(lambda run: ksd_tf.Explorer(run))


@pytest.fixture
def explorer(trained):
    return get_explorer(trained["run"])


def read_video(path):
    """The frames as RGB or RGBA, and the length in seconds."""
    if Path(path).suffix == ".mp4":
        with av.open(path) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
            return np.array(frames, int), container.duration / av.time_base
    with Image.open(path) as image:
        assert image.info["loop"] == 0
        mode = "RGBA" if image.mode == "RGBA" else "RGB"
        frames = [(f.convert(mode), f.info["duration"]) for f in ImageSequence.Iterator(image)]
    return np.array([frame for frame, _ in frames], int), sum(ms for _, ms in frames) / 1000


def test_sample_writes_png_files_and_grids(trained, explorer, cli):
    expected = explorer.model.generate_images(range(4), labels=2)
    exit_status, stdout, _ = cli(
        "sample", trained["run"], "--count=4", "--class=caña", "--out=pngs", "--json"
    )
    assert (exit_status, json.loads(stdout)["count"]) == (0, 4)
    paths = sorted(Path("pngs").iterdir())
    assert paths[3].name == "seed-0000003-class-2.png"
    np.testing.assert_array_equal([Image.open(path) for path in paths], expected)
    explorer.sample(count=4, label="2", out="grid.png", scale=3)
    np.testing.assert_array_equal(np.asarray(Image.open("grid.png"))[-48::3, -48::3], expected[3])
    explorer.sample(count=4, label="2", out="grid.JPG")
    assert Image.open("grid.JPG").format == "JPEG"
    assert np.abs(np.asarray(Image.open("grid.JPG"), int)[-16:, -16:] - expected[3]).mean() < 5


def test_seed_lists_select_the_same_images_as_consecutive_seeds(explorer):
    expected = explorer.generate_images(seed=-2, count=10)
    assert_images_close(explorer.generate_images(seeds="7, -2-0,3"), expected[[9, 0, 1, 2, 5]])
    assert_images_close(explorer.generate_images(seeds=np.array([4, 4])), expected[[6, 6]])


@given(st.lists(st.tuples(st.integers(-(2**63), 2**63 - 5), st.integers(0, 4)), min_size=1))
def test_integer_lists_expand_their_ranges(ranges):
    text = ",".join(f"{first}-{first + extra}" if extra else str(first) for first, extra in ranges)
    expected = [first + offset for first, extra in ranges for offset in range(extra + 1)]
    assert parse_integer_list("seeds", text) == expected


def test_latents_from_a_file_give_their_images(explorer):
    latents = explorer.model.sampler.latents(np.array([5, 9]))
    np.savez("labeled.npz", latents=latents, labels=[2, 0])
    np.save("one.npy", latents[0].astype(np.float64))
    expected = explorer.generate_images(seeds=[5, 9])
    assert_images_close(explorer.generate_images(latents="labeled.npz"), expected)
    assert_images_close(explorer.generate_images(latents="one.npy", label="caña"), expected[:1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"z": np.zeros((1, 8))}, "no `latents` array; it has z"),
        ({"latents": np.zeros((2, 5))}, r"expects \(count, 8\)"),
        ({"latents": np.zeros((0, 8))}, "expected 1 to"),
        ({"latents": np.full((1, 8), 1e300)}, "NaN or infinity"),
        ({"latents": np.array([{}])}, "never loaded"),
        ({"latents": np.zeros((1, 8)), "labels": [3]}, "from 0 to 2"),
    ],
)
def test_invalid_latent_files_are_rejected(explorer, arrays, message):
    np.savez("latents.npz", **arrays)
    with pytest.raises(DataError, match=message):
        explorer.generate_images(latents="latents.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "x.bmp"}, "Cannot write .bmp files"),
        ({"label": "cana"}, "Did you mean 'caña'"),
        ({"seeds": "5-3"}, "ascending ranges"),
        ({"seeds": "0-9999999999"}, "at most 1,000,000"),
        ({"seeds": "1", "seed": 2}, "cannot be combined"),
        ({"seeds": "1", "count": 2}, "only for variation"),
        ({"seeds": "1,2", "variation": 0.1}, "one seed or latent"),
        ({"seed": 2**63 - 1, "count": 2}, "64-bit"),
        ({"directions": "1:2"}, "INDEX=OFFSET"),
        ({"directions": {8: 1}}, "from 0 to 7"),
        ({"mix_fraction": 0.5}, "requires mix_seed"),
        ({"mix_seed": 1, "mix_stages": "0"}, "style-based"),
        ({"fps": 10}, "require an out that ends in .mp4"),
        ({"out": "x.gif", "fps": 60}, "at most 50"),
        ({"out": "x.mp4", "seconds": 1e300}, r"seconds \* fps"),
        ({"out": "x.png", "count": 10**6, "scale": 2}, "count must be at most"),
    ],
)
def test_invalid_options_are_rejected_before_anything_is_written(explorer, options, message):
    with pytest.raises(SettingsError, match=message):
        explorer.sample(**options)
    assert not list(Path().iterdir())


def test_sample_never_replaces_an_input(trained, source):
    content = source.read_bytes()
    Path("link.npz").symlink_to(source)
    np.savez("latents.npz", latents=np.zeros((1, 8)))
    checkpoint = next(Path(trained["run"]).glob("checkpoints/*.npz"))
    for out in (source, "link.npz", "latents.npz", checkpoint):
        with pytest.raises(OutputError, match="would overwrite the input"):
            ksd_tf.sample(trained["run"], latents="latents.npz", out=out)
    assert source.read_bytes() == content


def test_samples_inside_a_dataset_directory_do_not_become_training_data(trained):
    for index, image in enumerate(make_smooth_images(5)):
        Image.fromarray(image).save(f"{index}.png")
    record = Path(shutil.copytree(trained["run"], "run"), "run.json")
    stored = json.loads(record.read_text())
    stored["settings"]["dataset"] = str(Path.cwd())
    record.write_text(json.dumps(stored))
    explorer = ksd_tf.Explorer("run")
    for out in (None, "more", "truncation-0.7"):
        assert len(list(Path(explorer.sample(count=3, out=out)["out"]).glob("*.png"))) == 3
    for out in (".", "grid.png"):
        with pytest.raises(OutputError, match="would change the input directory"):
            explorer.sample(out=out)
    assert ksd_tf.inspect_data(".")["count"] == 5


def test_variations_start_at_the_original_and_spread_with_the_option(explorer):
    original = explorer.generate_images(seeds=[7]).astype(int)
    distances = []
    for variation in (0.05, 0.5):
        images = explorer.generate_images(seed=7, count=12, variation=variation)
        assert_images_close(images[:1], original)
        assert len(np.unique(images, axis=0)) == 12
        distances.append(np.abs(images - original).mean())
    assert 3 * distances[0] < distances[1]
    explorer.sample(seeds=7, count=3, variation=0.2, out="pngs")
    assert len(list(Path("pngs").iterdir())) == 3


def test_truncation_scales_latents_without_a_mapping_network(trained, explorer):
    sampler, seeds = explorer.model.sampler, np.arange(3)
    generated = explorer.model.generator([0.5 * sampler.latents(seeds), seeds.astype("int32")])
    expected = np.rint((np.asarray(generated) + 1) * 127.5)
    assert_images_close(sample_images(trained["run"], count=3, truncation=0.5), expected)


@pytest.mark.parametrize("suffix", VIDEO_FORMATS)
def test_videos_have_the_requested_length_and_scale_and_pass_through_the_seeds(explorer, suffix):
    result = explorer.sample(seeds=[4, 9, 2], out=f"x{suffix}", seconds=1.5, fps=24, scale=4)
    frames, seconds = read_video(result["out"])
    assert frames.shape == (result["frames"], 64, 64, 3) == (36, 64, 64, 3)
    assert seconds == pytest.approx(1.5, abs=0.005)
    keyframes = explorer.generate_images(seeds=[4, 9, 2], label="1")
    errors = np.abs(frames[:, None, 2::4, 2::4] - keyframes).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=0) == pytest.approx([0, 12, 24], abs=1)
    assert errors[::12].diagonal().max() < 4
    changes = np.abs(frames - np.roll(frames, 1, axis=0)).mean(axis=(1, 2, 3))
    assert changes[0] < 1.5 * changes[1:].max()  # no jump where the loop restarts


def test_video_defaults(explorer):
    assert read_video(explorer.sample(count=2, out="x.gif")["out"])[0].shape == (40, 16, 16, 3)
    assert read_video(explorer.sample(count=2, out="x.mp4")["out"])[0].shape == (60, 256, 256, 3)


@pytest.mark.parametrize(
    ("edit", "frame_index"), [({"directions": {0: 3}}, 2), ({"mix_seed": 5, "mix_fraction": 1}, 4)]
)
def test_a_video_of_one_image_animates_its_edit(explorer, monkeypatch, edit, frame_index):
    frames = []
    monkeypatch.setattr("ksd_tf.commands.sample.write_video", lambda _, x, fps: frames.extend(x))
    explorer.sample(seeds=[3], **edit, seconds=1, fps=8, out="x.gif")
    assert_images_close([frames[0]], explorer.generate_images(seeds=[3]))
    assert_images_close([frames[frame_index]], explorer.generate_images(seeds=[3], **edit))
    assert np.abs(frames[0].astype(int) - frames[frame_index]).max() > 3


@pytest.mark.parametrize("suffix", VIDEO_FORMATS)
@pytest.mark.parametrize("channels", [1, 4])
def test_videos_keep_gray_levels_and_handle_alpha(suffix, channels):
    frames = np.full((2, 16, 32, channels), 255, np.uint8)
    frames[..., 0] = 100
    frames[1, :, 16:] = 0  # for RGBA, a transparent part over an opaque frame
    write_video(Path(f"x{suffix}"), frames, 10)
    actual = read_video(f"x{suffix}")[0][1, 8, [4, 28]]
    expected = [[100] * 3, [0] * 3] if channels == 1 else [[100, 255, 255], [255] * 3]
    if (suffix, channels) == (".webp", 4):
        assert actual[:, 3].tolist() == [255, 0]
        actual, expected = actual[0, :3], expected[0]
    assert_images_close(actual, expected, tolerance=4)


@pytest.mark.parametrize("suffix", VIDEO_FORMATS)
def test_videos_reach_the_disk_while_frames_are_generated(suffix):
    image, sizes = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), []

    def generate_frames():
        for index in range(150):
            yield image * np.uint8((2 * index + 1) % 256)
        sizes.extend(path.stat().st_size for path in Path().iterdir())

    write_video(path := Path(f"x{suffix}"), generate_frames(), 20)
    assert sizes[0] > 0.5 * path.stat().st_size
