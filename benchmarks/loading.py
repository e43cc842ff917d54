"""Import time and memory of each dataset format, against a plain loop over its library.

Each measurement is a new process with an empty cache. The plain loop only decodes into an array
in memory. The import also writes the cache, hashes each image, and reads the splits and labels.
"""

import argparse
import io
import json
import os
import sys
import tarfile
import time
import zipfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import h5py
import numpy as np
import pyarrow.parquet
import tifffile
from PIL import Image

from benchmarks import common
from ksd_tf.config.preprocessing import PreprocessingConfig
from ksd_tf.data import readers
from ksd_tf.data.datasets import locate_dataset

RESOLUTION, CLASS_COUNT, DISTINCT_COUNT = 32, 10, 1000
PATHS = {
    "png": "png", "jpeg": "jpeg", "zip": "set.zip", "tar": "set.tar", "tar.gz": "set.tar.gz",
    "parquet": "set.parquet", "tiff": "set.tif", "npy": "set.npy", "npz": "set.npz",
    "hdf5": "set.h5",
}  # fmt: skip
PHOTO_COUNT, PHOTO_SIZE = 40, (4000, 3000)
JPEG_SIZE = (160, 120)


def create_image(size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    """Return smooth color with grain, which compresses about as a photo does."""
    width, height = size
    coarse = rng.integers(0, 240, (max(height // 40, 5), max(width // 40, 5), 3), np.uint8)
    smooth = np.minimum(Image.fromarray(coarse).resize(size), 240)
    return Image.fromarray(smooth + rng.integers(0, 12, (height, width, 1), np.uint8))


def encode_image(image: Image.Image, image_format: str) -> bytes:
    image.save(file := io.BytesIO(), image_format, quality=90)
    return file.getvalue()


def write_dataset(name: str, count: int) -> None:
    """Write `count` images in the format `name`, repeating `DISTINCT_COUNT` different ones."""
    rng, path = np.random.default_rng(0), Path(PATHS[name])
    size, image_format = (JPEG_SIZE, "JPEG") if name == "jpeg" else ((RESOLUTION,) * 2, "PNG")
    images = [create_image(size, rng) for _ in range(DISTINCT_COUNT)]
    indices, labels = np.arange(count) % DISTINCT_COUNT, np.arange(count) % CLASS_COUNT
    if name in ("tiff", "npy", "npz", "hdf5"):
        array = np.array(images)[indices]
        if name == "tiff":
            tifffile.imwrite(path, array)
        elif name == "npy":
            np.save(path, array)
        elif name == "npz":
            np.savez(path, images=array, labels=labels)
        else:
            with h5py.File(path, "w") as file:
                file["images"], file["labels"] = array, labels
        return
    contents = [encode_image(image, image_format) for image in images]
    suffix = image_format.lower()
    files = {f"{labels[i]}/{i:06}.{suffix}": contents[index] for i, index in enumerate(indices)}
    if name == "parquet":
        table = {"image": [{"bytes": content} for content in files.values()], "label": labels}
        pyarrow.parquet.write_table(pyarrow.table(table), path, use_dictionary=False)
    elif name == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for file_name, content in files.items():
                archive.writestr(file_name, content)
    elif name.startswith("tar"):
        options = {"mode": "w:gz", "compresslevel": 1} if name == "tar.gz" else {"mode": "w"}
        with tarfile.open(path, **options) as archive:
            for file_name, content in files.items():
                member = tarfile.TarInfo(file_name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    else:
        for label in range(CLASS_COUNT):
            (path / str(label)).mkdir(parents=True)
        for file_name, content in files.items():
            (path / file_name).write_bytes(content)


def iterate_plainly(path: Path) -> Iterator[np.ndarray]:
    """Yield the images at `path` with the most obvious use of the format's library."""

    def decode(file: object) -> np.ndarray:
        return np.asarray(Image.open(file).convert("RGB").resize((RESOLUTION, RESOLUTION)))

    if path.is_dir():
        yield from map(decode, sorted(path.glob("*/*")))
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            yield from (decode(io.BytesIO(archive.read(name))) for name in archive.namelist())
    elif ".tar" in path.suffixes:
        with tarfile.open(path) as archive:
            yield from (decode(io.BytesIO(archive.extractfile(m).read())) for m in archive)
    elif path.suffix == ".parquet":
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches():
            yield from (decode(io.BytesIO(row["image"]["bytes"])) for row in batch.to_pylist())
    elif path.suffix == ".tif":
        with tifffile.TiffFile(path) as tiff:
            yield from (page.asarray() for page in tiff.pages)
    elif path.suffix == ".h5":
        with h5py.File(path) as file:
            yield from file["images"]
    else:
        yield from np.load(path)["images"] if path.suffix == ".npz" else np.load(path)


def time_method(method: str, path: str) -> None:
    """Print the wall and CPU seconds of one import, without those of importing modules."""
    for module in iter_modules(readers.__path__):
        if module.name != "tfds":
            import_module(f"{readers.__name__}.{module.name}")
    Image.init()
    start = np.array([time.perf_counter(), time.process_time()])
    if method == "plain":
        count = len(np.stack(list(iterate_plainly(Path(path)))))
    else:
        count = len(locate_dataset(path).load(PreprocessingConfig(resolution=RESOLUTION)))
    wall, cpu = np.array([time.perf_counter(), time.process_time()]) - start
    print(json.dumps({"wall": wall, "cpu": cpu, "count": count}))


def measure_method(method: str, path: str, count: int, clock: str) -> tuple[float, float]:
    """Return the seconds and the peak MB of memory, without mapped files."""
    measured = common.measure(sys.executable, "-m", __spec__.name, "--worker", method, path)
    assert measured.result["count"] == count
    return measured.result[clock], measured.owned_gb * 1000


def compare_format(name: str, counts: list[int], clock: str) -> None:
    rows = []
    for count in counts:
        with common.scratch():
            write_dataset(name, count)
            plain, cold = (measure_method(m, PATHS[name], count, clock) for m in ("plain", "ksd"))
        rows.append((cold, plain))
        figures = f"{cold[0]:.2f} s, {cold[1]:.0f} MB against {plain[0]:.2f} s, {plain[1]:.0f} MB"
        common.print_target_result(f"{name}, {count:,} images", figures, cold[0] <= plain[0])
    if len(counts) > 1:
        (small, _), (large, _) = rows[0], rows[-1]
        growth = large[0] / small[0] / (counts[-1] / counts[0])
        common.print_target_result(f"{name}, linear time", f"{growth:.2f}x an image", growth < 1.25)
        figures = f"{(large[1] - small[1]) * 1e6 / (counts[-1] - counts[0]):.0f} bytes an image"
        common.print_target_result(f"{name}, flat memory", figures, large[1] < 1.25 * small[1])


def compare_photos(clock: str) -> None:
    with common.scratch():
        content = encode_image(create_image(PHOTO_SIZE, np.random.default_rng(0)), "JPEG")
        Path("photos/a").mkdir(parents=True)
        for index in range(PHOTO_COUNT):
            Path(f"photos/a/{index}.jpg").write_bytes(content)
        plain, cold = (measure_method(m, "photos", PHOTO_COUNT, clock)[0] for m in ("plain", "ksd"))
    figures = f"{1000 * cold / PHOTO_COUNT:.0f} against {1000 * plain / PHOTO_COUNT:.0f} ms a photo"
    common.print_target_result("12-megapixel JPEGs, 3x as fast", figures, 3 * cold <= plain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*PATHS, "photos"]
    parser.add_argument("--formats", nargs="+", choices=names, default=names)
    parser.add_argument("--counts", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        time_method(*arguments.worker)
        return
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parents[1])  # workers run elsewhere
    for name in arguments.formats:
        if name == "photos":
            compare_photos(arguments.clock)
        else:
            compare_format(name, arguments.counts, arguments.clock)


if __name__ == "__main__":
    main()
