"""A run of format 1 keeps the images, labels and validation split that it trained with."""

import pytest

from ksd_tf.config.preprocessing import LoadConfig, PreprocessingConfig
from ksd_tf.data.datasets import locate_dataset
from tests.data_version_1_cases import BUILDERS

# Printed by ksd-tf 0.1.0: resolution, channels, image count, class count, and the fingerprints
# with labels of the dataset and of its validation split.
RELEASED_RESULTS = {
    "tiff_stacks": (16, 3, 20, 0, "11f18e0025f37fae", "2bb43cc9b9a197b0"),
    "transparent_images": (32, 3, 20, 0, "9c61f0e9320d8d50", "5089e7c679d299a7"),
    "12_bit_images": (16, 1, 20, 0, "7b8c09316bf1c452", "7a30fdb097af7e44"),
    "odd_margins_and_pixel_art": (32, 3, 20, 0, "8c0c6d1093eb9898", "7f497107d679fd78"),
    "test_split": (16, 3, 40, 2, "7c280b3163f8729d", "a9f0923e558ba26f"),
    "split_tables": (16, 3, 20, 11, "064172ee95da4178", "39bf25a187c388b2"),
    "shard_directories": (16, 3, 30, 3, "82215a2bb9fbbdf7", "ef2abef10d972aed"),
    "near_duplicates": (64, 3, 200, 0, "659f5004e1c012ae", "194a540a8273cba5"),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_stored_run_loads_its_original_data(name):
    source, expected = locate_dataset(BUILDERS[name]()), RELEASED_RESULTS[name]
    settings = PreprocessingConfig(resolution=expected[0])
    current = source.load(settings)  # fills any cache that the two versions might share

    dataset = source.load(LoadConfig.from_stored(settings, None))

    fingerprints = (dataset.fingerprint(True), dataset.split()[1].fingerprint(True))
    counts = (dataset.channels, len(dataset), len(dataset.class_names))
    assert (dataset.resolution, *counts, *fingerprints) == expected
    assert (current.fingerprint(True), current.split()[1].fingerprint(True)) != fingerprints


def test_moved_dataset_is_recognized_with_its_original_split():
    resolution, *_, fingerprint, validation_fingerprint = RELEASED_RESULTS["test_split"]
    config = LoadConfig.from_stored(PreprocessingConfig(resolution=resolution), None)
    source = locate_dataset(BUILDERS["test_split"]())

    dataset, is_training_data = source.load_for_run(config, fingerprint, True)
    assert is_training_data and dataset.split()[1].fingerprint(True) == validation_fingerprint

    dataset, is_training_data = source.load_for_run(config, "of other images", True)
    assert not is_training_data and len(dataset) == 20  # the training split alone
