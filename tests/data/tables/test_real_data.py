"""Sample tables of the real data sets in the shared directory."""

from collections import Counter

from torchsig.data.files import find_images
from torchsig.data.tables.reader import read_sample_table


def test_ham10000_samples_are_equal_in_ham_and_isic_formats(shared_directory):
    directory = shared_directory / "data/ham10000"
    files = find_images(directory / "images")
    ham = read_sample_table(files, directory / "HAM10000_metadata.csv")
    isic = read_sample_table(
        files, directory / "ISIC_2019_Training_GroundTruth.csv", metadata=directory / "ISIC_2019_Training_Metadata.csv"
    )
    assert (len(ham.files), len(ham.classes), ham.group_source) == (6660, 7, "column lesion_id")
    assert isic.declared_classes == [*isic.classes, "UNK"]
    assert isic.group_ids == ham.group_ids
    assert [label == "MEL" for label in isic.targets] == [label == "mel" for label in ham.targets]


def test_outex_samples_have_predefined_split(shared_directory):
    samples = read_sample_table(find_images(shared_directory / "data/outex_tc10"))
    assert len(samples.classes) == 24
    assert Counter(samples.predefined_splits) == {"train": 480, "test": 960}


def test_breakhis_samples_use_tumour_column(shared_directory):
    directory = shared_directory / "data/breakhis"
    samples = read_sample_table(find_images(directory / "images"), directory / "labels.csv")
    assert samples.classes == ["benign", "malignant"]
    assert len(set(samples.group_ids)) == 27
    assert "column tumour, not subtype" in samples.notes[0]


def test_benchmark_samples_have_expected_group_counts(shared_directory):
    expected_group_counts = {
        "suite/kather": 10,
        "suite/kth_tips2b": 44,
        "suite/kolektor": 48,
        "suite/blood_cells": 1,
        "suite/eurosat": 1,
        "suite/ucmerced": 1,
        "masked_lesions": 1,
    }
    for name, expected_count in expected_group_counts.items():
        directory = shared_directory / "data" / name
        samples = read_sample_table(find_images(directory), directory / "labels.csv")
        assert len(set(samples.group_ids)) == expected_count
        assert len(samples.files) == len(list((directory / "images").iterdir()))
