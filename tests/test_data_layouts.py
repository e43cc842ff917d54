"""Splits and labels of image files, as other tools lay them out."""

import json
import shutil

import numpy as np
import pyarrow.parquet
import pytest

from ksd_tf.data import splits
from ksd_tf.errors import DataError
from tests.data_helpers import get_classes, load, write_files, write_images


@pytest.mark.parametrize(
    ("train", "others"),
    [("train", "val eval"), ("train_dataset", "test_dataset"), ("Training", "Testing"),
     ("seg_train", "seg_test seg_pred"), ("train2017", "val2017"), ("trainset", "testset"),
     ("data/train", "data/valid samples")],
)  # fmt: skip
def test_only_the_training_split_is_read(train, others):
    directories = [train, *others.split()]
    names = [f"{d}/{name}/0.png" for d in directories for name in ("cat", "dog")]
    images = write_images([f"{train}/cat/1.png", *names])
    dataset = load("set")
    np.testing.assert_array_equal(dataset[:], images[[1, 0, 2]])
    assert get_classes(dataset) == ["cat", "cat", "dog"]
    assert dataset.describe()[0].startswith("Split: train, without ")
    assert len(load("set", split="all")) == len(images)


def test_split_selects_others_by_any_spelling():
    images = write_images("train/a.png valid/a.png test_set/a.png")
    np.testing.assert_array_equal(load("set", split="val")[:], images[[1]])
    np.testing.assert_array_equal(load("set", split="test_set, train")[:], images[[2, 0]])
    with pytest.raises(DataError, match=r"no split 'extra'\. It has train \(1\), test \(1\), val"):
        load("set", split="extra")
    with pytest.raises(DataError, match="has no splits"):
        load("set/train", split="test")


@pytest.mark.parametrize(
    "names", ["val/0.png test/0.png", "train/0.png test/0.png cat/0.png dog/0.png"]
)
def test_unclear_training_split_is_an_error(names):
    write_images(names)
    with pytest.raises(DataError, match=r"ambiguous.*test \(1\).*--split all"):
        load("set")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("bus/0.png car/0.png train/0.png", "bus car train"),
        ("bullet_train/0.png cat/0.png test_tube/0.png", "bullet_train cat test_tube"),
        ("cat/test/0.png cat/train/0.png dog/test/0.png dog/train/0.png", "cat dog"),
        ("train/a/images/0.png train/b/images/0.png val/images/0.png test/images/0.png", "a b"),
        ("testA/0.png testB/0.png trainA/0.png trainB/0.png", "a b"),
        ("part1/cat/0.png part1/dog/0.png part2/cat/0.png", "cat dog cat"),
        ("cat/2019/0.png cat/2020/0.png dog/x/0.png", "cat cat dog"),
        ("10/0.png 2/0.png", "10 2"),
    ],
)
def test_classes_from_directories(names, expected):
    write_images(names)
    dataset = load("set")
    assert get_classes(dataset) == expected.split()
    assert dataset.label_origin.startswith("directory names")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("00000/img00000000.png 00001/img00001000.png", "StyleGAN's shards"),
        ("00000/00000.png 01000/01000.png", "00000, 01000 may be shards"),
        ("part1/0.png part2/0.png", "--label-source directories"),
        ("images/0.png masks/0.png", "images, masks"),
        ("x/cat/0.png x/dog/0.png y/cat/0.png y/dog/0.png", "directories:2 for cat, dog"),
    ],
)
def test_ambiguous_directories_are_not_classes_until_chosen(names, message):
    count = len(write_images(names))
    dataset = load("set")
    assert (len(dataset), dataset.labels) == (count, None) and message in dataset.label_error
    for level in range(1, names.split()[0].count("/") + 1):
        expected = [name.split("/")[level - 1] for name in names.split()]
        assert get_classes(load("set", label_source=f"directories:{level}")) == expected


def test_image_key_selects_files():
    images = write_images("images/0.png masks/0.png")
    np.testing.assert_array_equal(load("set", image_key="images/*")[:], images[:1])


@pytest.mark.parametrize("labels", [[2, 0, 10], [[0, 1.0, 0], [1, 0, 0], [0, 0, 1]], None])
def test_stylegan_zip(labels):
    names = [f"{index:05d}/img{index * 1000:08d}.png" for index in range(3)]
    write_images(names)
    pairs = labels and list(zip(names, labels, strict=True))
    write_files({"dataset.json": json.dumps({"labels": pairs})})
    dataset = load(shutil.make_archive("dataset", "zip", "set"))
    if labels:
        assert dataset.labels.tolist() == [1, 0, 2] and "dataset.json" in dataset.label_origin
    else:
        assert dataset.labels is None and "no labels" in dataset.label_error


TABLES = {
    "plain": ("labels.csv", "filename,label\na.jpg,né\nb.jpg,n2\n"),
    "excel": ("L.CSV", '\ufeffLabel;FileName\r\n\r\n"né"; A.JPG \r\n;\r\nn2;part2\\b.jpg'),
    "tabs": ("l.tsv", "sep=\t\nfilename\tlabel\t\na.jpg\tne\u0301\t\nb.jpg\tn2\t\n"),
    "title": ("l.csv", "Name,Spring shoot\nFile\n\nimage_id,class\na,né\nb,n2\nTotal,2"),
    "title_with_suffixes": ("l.csv", "Shoot, 2 files\nid,photo,class\n1,a.jpg,né\n2,b.jpg,n2"),
    "no_header": ("l.csv", "a.jpg,né\nb.jpg,n2"),
    "absolute": ("l.csv", "path,label\nC:\\x\\part1\\a.jpg,né\n/home/x/part2/b.jpg,n2"),
    "elsewhere": ("meta/l.csv", "file,label\n../part1/a.jpg,né\nb.jpg,n2\ngone.jpg,n3"),
    "text": ("labels.txt", "part1/a.jpg né\npart2/b.jpg n2\n"),
    "json_lines": (
        "metadata.jsonl",
        '{"file_name": "part1/a.jpg", "label": "né"}\r\n\n{"label": "n2", "file_name": "b.jpg"}',
    ),
}


@pytest.mark.parametrize("case", TABLES)
def test_label_file_takes_precedence_over_directories(case):
    name, content = TABLES[case]
    write_images("part1/a.jpg part2/b.jpg")
    dataset = load(write_files({name: content}))
    assert get_classes(dataset) == ["né", "n2"] and name in dataset.label_origin
    assert get_classes(load("set", label_source="directories")) == ["part1", "part2"]
    assert load("set", label_source="none").labels is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("filename,label\na.jpg,é\nb.jpg,x".encode("cp1252"), "not UTF-8"),
        ("filename,label\na.jpg,x".encode("utf-16"), "not UTF-8"),
        ("filename,class,xmin\na.jpg,x,1\na.jpg,y,2", "two labels"),
        ("filename,label\na.jpg,dog\nb.jpg,Dog.", "look like one class"),
        ("filename,label\na.jpg,", "row 2"),
        ("filename,label\na.jpg,x,y", "more cells"),
        ("filename,label\nother.jpg,x", "no row for 2 images"),
        ("filename,breed,age\na.jpg,x,1\nb.jpg,y,2", "--label-column from breed, age"),
        ("a.jpg,1,9,car\nb.jpg,2,9,car", "--label-column from 2, 3, 4"),
    ],
)
def test_label_problem_names_its_cause_and_keeps_the_images(content, message):
    write_images("cat/a.jpg dog/b.jpg")
    dataset = load(write_files({"labels.csv": content}))
    assert (len(dataset), dataset.labels) == (2, None) and message in dataset.label_error


@pytest.mark.parametrize(
    "content", ["file_name,text\ncat/a.jpg,A cat\ndog/b.jpg,A dog", "label,name\n0,cat\n1,dog"]
)
def test_table_without_image_labels_leaves_the_directories(content):
    write_images("cat/a.jpg dog/b.jpg")
    assert get_classes(load(write_files({"metadata.csv": content}))) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("cells", "expected"), [("10.0 2 2e0", "10 2 2"), ("01 02 02", "01 02 02")]
)
def test_numeric_labels_as_spreadsheets_write_them(cells, expected):
    write_images("0.png 1.png 2.png")
    rows = "".join(f"{index}.png,{cell}\n" for index, cell in enumerate(cells.split()))
    assert get_classes(load(write_files({"l.csv": "file,label\n" + rows}))) == expected.split()


def test_imagefolder_metadata_is_relative_to_its_directory():
    write_images("test/0.png test/1.png train/0.png train/1.png")
    write_files({"train/metadata.csv": "file_name,label,size\n0.png,cat,S\n1.png,dog,L"})
    table = {"file_name": ["0.png", "1.png"], "label": ["dog", "cat"]}
    pyarrow.parquet.write_table(pyarrow.table(table), "set/test/metadata.parquet")
    assert get_classes(load("set")) == ["cat", "dog"]
    assert get_classes(load("set", label_column="Size")) == ["S", "L"]
    assert get_classes(load("set", split="all")) == ["dog", "cat", "cat", "dog"]


def test_kaggle_layout_ignores_the_unlabeled_test_split():
    write_images("test/0.png test/1.png train/0.png train/1.png")
    rows = "id,label\n0,{}\n1,{}"
    write_files({"train.csv": rows.format(3, 4), "sample_submission.csv": rows.format(0, 0)})
    assert get_classes(load("set")) == ["3", "4"]
    assert load("set", split="test").labels is None


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": "filename,label\nb.jpg,x\nc.jpg,y", "val.csv": "filename,label\na.jpg,z"},
        {"all.csv": "filename,label,split\na.jpg,z,valid\nb.jpg,x,train\nc.jpg,y,Train"},
        {"meta/train.txt": "b\nc\n", "meta/val.txt": "a\n", "l.csv": "a.jpg,z\nb.jpg,x\nc.jpg,y"},
    ],
)
def test_splits_from_tables(files):
    write_images("images/a.jpg images/b.jpg images/c.jpg")
    assert get_classes(load(write_files(files))) == ["x", "y"]
    assert get_classes(load("set", split="val")) == ["z"]
    assert get_classes(load("set", split="all")) == ["z", "x", "y"]


def test_images_that_train_csv_omits_are_not_trained_on():
    write_images("a.jpg b.jpg c.jpg")
    dataset = load(write_files({"train.csv": "filename,label\nb.jpg,x\nc.jpg,y"}))
    assert get_classes(dataset) == ["x", "y"] and dataset.unused_splits == ("other",)


def test_splits_from_file_names():
    images = write_images("Test_0.jpg Train_0.jpg Train_1.jpg")
    np.testing.assert_array_equal(load("set")[:], images[1:])
    write_images("car_0.jpg")
    assert len(load("set")) == 4


def test_celeba_attributes_and_partition():
    write_images([f"img_align_celeba/{number:06d}.jpg" for number in (1, 2, 3)])
    rows = "000001.jpg -1  1\n000002.jpg  1  1\n000003.jpg  1 -1\n"
    write_files(
        {
            "Anno/list_attr_celeba.txt": f"3\r\nBald Smiling \r\n{rows}",
            "Eval/list_eval_partition.txt": "000001.jpg 0\n000002.jpg 0\n000003.jpg 2\n",
        }
    )
    assert "--label-column from Bald, Smiling" in load("set").label_error
    assert get_classes(load("set", label_column="Bald")) == ["not_Bald", "Bald"]
    assert get_classes(load("set", label_column="smiling", split="test")) == ["not_Smiling"]


def test_celeba_zip_has_the_official_partition(monkeypatch):
    names = [f"img_align_celeba/{number:06d}.jpg" for number in range(1, 202_600)]
    values, counts = np.unique(splits.get_celeba_splits(names), return_counts=True)
    assert dict(zip(values, counts, strict=True)) == {
        "train": 162_770, "validation": 19_867, "test": 19_962,
    }  # fmt: skip
    assert splits.get_celeba_splits([*names[1:], "other.jpg"]) is None

    monkeypatch.setattr(splits, "CELEBA_SPLIT_ENDS", {"train": 3, "validation": 4, "test": 5})
    images = write_images(names[:5])
    np.testing.assert_array_equal(load(shutil.make_archive("celeba", "zip", "set"))[:], images[:3])
