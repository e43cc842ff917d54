"""Datasets that ksd-tf 0.1.0 read differently from today. Each builder returns the path."""

import shutil

import numpy as np
from PIL import Image

from tests.data_helpers import encode_image, make_images, write_files, write_images


def write_tiff_stacks():
    stacks = [list(map(Image.fromarray, make_images(3, seed=seed))) for seed in range(20)]
    options = ({"save_all": True, "append_images": pages[1:]} for pages in stacks)
    contents = (encode_image(s[0], "TIFF", **o) for s, o in zip(stacks, options, strict=True))
    return write_files({f"{index}.tif": content for index, content in enumerate(contents)})


def write_transparent_images():
    return write_files({f"{i}.png": x for i, x in enumerate(make_images(20, 24, 20, 4))})


def write_12_bit_images():
    images = make_images(20, channels=1).astype(np.uint16) * 16
    return write_files({f"{index}.png": image for index, image in enumerate(images)})


def write_odd_margins_and_pixel_art():
    images = [*make_images(10, 32, 35), *(make_images(5, 24, 24) // 128 * 255)]
    images += list(make_images(5, 28, 28, 1))
    return write_files({f"{index}.png": image for index, image in enumerate(images)})


def write_test_split():
    splits, names = ("train", "test"), ("cat", "dog")
    write_images([f"{s}/{name}/{i}.png" for s in splits for name in names for i in range(10)])
    return "set"


def write_split_tables():
    write_images([f"images/{index}.png" for index in range(20)])
    rows = [f"{index}.png;{index % 11}\n" for index in range(20)]
    header = "filename;label\n"
    return write_files(
        {"train.csv": header + "".join(rows[:15]), "val.csv": header + "".join(rows[15:])}
    )


def write_shard_directories():
    write_images([f"{index // 10:05d}/img{index:08d}.png" for index in range(30)])
    write_files({"dataset.json": '{"labels": null}', "a.csv": "Title\nfilename,label\nx.png,y"})
    return shutil.make_archive("shards", "zip", "set")


def write_near_duplicates():
    images = make_images(100, 48, 48) // 2
    np.savez("data.npz", images=np.concat([images, images + 9]), y=np.arange(200) % 2)
    return "data.npz"


BUILDERS = {
    name.removeprefix("write_"): builder
    for name, builder in list(globals().items())
    if getattr(builder, "__module__", None) == __name__
}
