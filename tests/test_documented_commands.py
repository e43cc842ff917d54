"""Every shell example of the README and the manual, and every shipped config, runs to the end.

They run in this process, in page order, on stand-in 32 px color data, with a budget cut down.
"""

import functools
import io
import re
import shutil
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import ksd_tf
from ksd_tf.cli import main as main_module
from ksd_tf.cli.parser import COMMANDS, parse_arguments, parse_plugins
from ksd_tf.commands.planning import plan_run
from ksd_tf.commands.train import run_training
from ksd_tf.config import resolve
from ksd_tf.config.defaults import PRESETS
from tests.documented_commands import (
    PAGES,
    ROOT,
    SMALL_BUDGET,
    SMALL_VALUES,
    read_code_blocks,
    read_shell_examples,
    scale_down,
    split_commands,
)
from tests.helpers import make_smooth_images

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
DATASET_SETTINGS = ("dataset", "source", "real", "fake", "train", "held_out", "samples", "images")
IMAGE_COUNT = 24


def create_dataset(path, values):
    """Write a stand-in in the format of `path`'s suffix, with the names that `values` select."""
    images, labels = make_smooth_images(IMAGE_COUNT, 32), np.arange(IMAGE_COUNT) % 2
    image_key, label_key = values.get("image_key", "images"), values.get("label_column", "labels")
    layout = values.get("array_layout", "NHWC")
    array = images if "C" in layout else images[..., 0]
    array = np.einsum(f"{'NHWC'[: array.ndim]}->{layout}", array)
    path.parent.mkdir(parents=True, exist_ok=True)
    match path.suffix:
        case ".npz":
            np.savez(path, **{image_key: array, label_key: labels})
        case ".npy":
            np.save(path, array)
        case ".h5" | ".hdf5":
            with h5py.File(path, "w") as file:
                file.update({image_key: array, label_key: labels})
        case ".parquet":
            encoded = [{"bytes": encode_png(image)} for image in images]
            pq.write_table(pa.table({image_key: encoded, label_key: labels}), path)
        case ".tif" | ".tiff":
            first, *rest = (Image.fromarray(16 * x[..., 0].astype("u2")) for x in images)
            first.save(path, save_all=True, append_images=rest)
        case ".png" | ".jpg" | ".jpeg" | ".webp":
            Image.fromarray(images[0]).save(path)
        case ".zip" | ".tar" | ".gz":
            create_dataset(content := Path(f"{path.name}-content"), values)
            if path.suffix == ".zip":
                shutil.make_archive(path.with_suffix(""), "zip", content)
            else:
                with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
                    archive.add(content, "content")
        case _:
            create_image_directory(path, values)


def create_image_directory(path, values):
    splits = re.split(",", values.get("split", "").replace("all", "train,test"))
    rows = [f"file_name,{values.get('label_column')}"]
    for index, image in enumerate(make_smooth_images(IMAGE_COUNT * len(splits), 32)):
        name = Path(splits[index // IMAGE_COUNT], ["cat", "dog"][index % 2], f"{index}.png")
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(encode_png(image))
        rows.append(f"{name.as_posix()},{index % 2}")
    if "label_column" in values:
        (path / "metadata.csv").write_text("\n".join(rows))


def encode_png(image):
    Image.fromarray(image).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


@pytest.fixture(scope="module")
def get_stand_in_run(tmp_path_factory):
    """A function that returns a conditional run, with each class name that an example uses."""
    scripts = " ".join(" ".join(words) for page in PAGES for words in read_shell_examples(page))
    names = sorted({"cat", "dog", *re.findall(r"--(?:class|label)[ =](\S+)", scripts)})

    @functools.cache
    def get_run(architecture):
        directory = tmp_path_factory.mktemp("stand-in")
        labels = np.arange(IMAGE_COUNT) % len(names)
        images = make_smooth_images(IMAGE_COUNT, 32)
        np.savez(directory / "data.npz", images=images, labels=labels, class_names=names)
        flags = {"dataset": directory / "data.npz", "out": directory / "run", "steps": 1}
        flags = scale_down("train", flags | {"conditional": True, "architecture": architecture})
        run_training(plan_run(resolve.validate_overrides(flags)))
        return directory / "run"

    return get_run


@pytest.fixture
def run_example(cli, monkeypatch, tmp_path, get_stand_in_run, train_eagerly, unload_plugins):
    """A function that runs one example through `main`, after creating the inputs it names."""
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, name)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    for preset in PRESETS.values():
        for name in preset.keys() & SMALL_BUDGET:
            monkeypatch.setitem(preset, name, SMALL_BUDGET[name])

    def parse_and_prepare(arguments):
        name, flags = parse_arguments([re.sub("^/", "root/", word) for word in arguments])
        values = resolve.merge_overrides(flags, flags.get("config"))
        values = PRESETS.get(values.get("preset"), {}) | values
        for setting in values.keys() & DATASET_SETTINGS:
            # A directory with a TFDS dataset's name takes precedence over that dataset.
            for dataset in np.atleast_1d(values[setting]):
                path = Path(dataset.replace("*", "1")).expanduser()
                if dataset != "digits" and not path.exists():
                    create_dataset(path, values)
        if "latents" in values and not (path := Path(values["latents"])).exists():
            latents = np.ones((2, SMALL_VALUES["latent_size"]), "float32")
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, latents=latents) if path.suffix == ".npz" else np.save(path, latents)
        for setting in values.keys() & {"run", "fine_tune"}:
            if not (path := Path(values[setting]).expanduser()).exists():
                needs_style = "mix_stages" in values
                shutil.copytree(get_stand_in_run("style" if needs_style else "compact"), path)
        return name, scale_down(name, flags)

    def run_command(arguments):
        exit_status, stdout, stderr = cli(*arguments)
        assert exit_status == 0 and stdout, f"ksd-tf {' '.join(arguments)}\n{stderr}"

    monkeypatch.setattr("ksd_tf.explore.server.serve_page", lambda *_: None)  # it never returns
    monkeypatch.setattr(main_module, "parse_arguments", parse_and_prepare)
    return run_command


def test_commands_are_extracted_from_a_script():
    script = """
        pip install uv && uv run train.py --seed 1  # ksd-tf sample
        A='{"b": 1}' \\\n ksd-tf audit RUN --json > audit.json &
        python -m ksd_tf data 'my photos' && python tune.py
    """
    assert list(split_commands(script)) == [
        ["train", "--seed", "1"],
        ["audit", "RUN", "--json"],
        ["data", "my photos"],
        ["tune"],
    ]


def test_every_command_has_an_example():
    assert {words[0] for page in PAGES for words in read_shell_examples(page)} >= set(COMMANDS)


@pytest.mark.parametrize("page", [*filter(read_shell_examples, PAGES)], ids=lambda page: page.name)
def test_shell_examples_run(page, run_example):
    for arguments in read_shell_examples(page):
        run_example(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_prose_name_existing_flags(page):
    prose = re.sub("```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for command in re.findall(r"`((?:ksd-tf|python train\.py|python tune\.py) [^`]*)`", prose):
        (name, *words), *_ = split_commands(" ".join(command.split()))
        if name in COMMANDS:
            fields = {field for config in COMMANDS[name].configs for field in config.model_fields}
            flags = re.findall(r"--(?:no-)?([\w-]+)", " ".join(parse_plugins(words)[1]))
            known = fields | {"config", "json", "help", "class"}
            assert {flag.replace("-", "_") for flag in flags} <= known, command


@pytest.mark.parametrize(
    "content", [block for page in PAGES for block in read_code_blocks(page, "yaml")]
)
def test_config_examples_run(content, run_example):
    Path("config.yaml").write_text(content, encoding="utf-8")
    keys = resolve.read_config(Path("config.yaml"))
    name = "tune" if "space" in keys else "compare" if "losses" in keys else "train"
    run_example([name, "--config", "config.yaml"])


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_shipped_configs_run(path, run_example):
    # As shipped, it is valid, with every loss. Scaled down, one of those losses trains.
    values = resolve.read_config(path)
    options, settings = (
        config.from_dict({k: v for k, v in values.items() if k in config.model_fields})
        for config in COMMANDS["compare"].configs
    )
    for loss in options.losses:
        resolve.resolve_static_settings(settings.model_dump(exclude_unset=True) | {"loss": loss})
    run_example(["compare", "--config", str(path.relative_to(ROOT)), "--out", "study"])
    (run,) = Path("study/runs").iterdir()
    assert ksd_tf.load_run(run).run.settings.width == SMALL_VALUES["width"]
