"""The detection of groups in columns, paths and the file order, on features with a known group structure."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from tests.data.tables.helpers import make_image_files
from torchsig.data.grouping import apply_detection, detect_table_groups
from torchsig.data.groups import neighbor_test
from torchsig.data.groups.appearance import compute_appearance_features
from torchsig.data.groups.runs import _compute_boundary_distances
from torchsig.data.tables.reader import read_sample_table

FEATURE_COUNT = 60


def draw_features(*id_arrays, seed=0):
    """Return noise plus a larger random effect for each distinct value in each of ``id_arrays``."""
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(len(id_arrays[0]), FEATURE_COUNT))
    for ids in id_arrays:
        features += 2 * generator.normal(size=(ids.max() + 1, FEATURE_COUNT))[ids]
    return features


def make_cohort(patient_count, view_count=4):
    """Return a table whose image names have no order, and the patient of each row. A patient has one class."""
    patients = np.arange(patient_count * view_count) // view_count
    names = [f"{number}.png" for number in np.random.default_rng(0).permutation(len(patients))]
    return pd.DataFrame({"image": names, "label": np.array(["a", "b"])[patients % 2]}), patients


def detect(frame, features, duplicate_groups=None, **options):
    """Return the samples of the images in ``frame`` after the detection."""
    samples = read_sample_table(make_image_files(*frame.image), frame, **options)
    samples = replace(samples, strata=samples.targets)
    if not samples.group_search.requires_pixels:
        return samples
    duplicate_groups = np.arange(len(frame)) if duplicate_groups is None else duplicate_groups
    return apply_detection(samples, detect_table_groups(samples, features, duplicate_groups))


def assert_groups_equal(samples, expected_groups):
    assert samples.group_question is None
    assert "" not in samples.group_ids
    assert pd.factorize(np.array(samples.group_ids))[0].tolist() == pd.factorize(expected_groups)[0].tolist()


def assert_no_groups(samples):
    assert (samples.group_source, samples.group_question) == (None, None)


def parse_choices(question):
    """Return the keyword arguments that follow each ``pass`` or ``, or`` in ``question``."""
    clauses = question.replace(", or group_", " pass group_").replace("Pass ", "pass ").split("pass ")[1:]
    options = [clause.split(" to ")[0].removesuffix(".").replace(" and ", ", ") for clause in clauses]
    return [eval(f"dict({option})") for option in options]


@pytest.mark.parametrize(
    "path_format",
    [
        "{label}/person {patient}/{view}.png",
        "{label}/{patient}/visit {parity}/{view}.png",
        "{label}/P{patient}_{view}.png",
        "{label}/{letters}-{view}.png",
        "{label}/{view} of {letters}.png",
        "{label}/{number}_{letters}_HE.tif",
        "{label}/2024-03-01_slide_{patient}_x{view}_y{parity}.png",
        "{label}/v{view}p{patient}.png",
        "{label}/{patient:03}{view:02}.png",
        "{label}/{letters}{view_letter}.png",
        "{label}/{patient}{view_letter}.png",
        "{label}/view {view}/{letters}.png",
        "{label}/{patient} ({view}).png",
    ],
)
def test_ids_in_paths_are_found_and_apply_to_other_files(path_format):
    frame, patients = make_cohort(12)

    def format_path(row, view):
        patient = patients[row]
        return path_format.format(
            label=frame.label[row],
            patient=patient + 1,
            letters="qx"[patient % 4 // 2] + "abc"[patient // 4] + "mn"[patient % 2],
            view=view,
            view_letter="abcde"[view],
            parity=view % 2,
            number=row * 37 % 48,
        )

    frame["image"] = [format_path(row, row % 4) for row in frame.index]
    samples = detect(frame, draw_features(patients))
    assert_groups_equal(samples, patients)

    known_sources = {source for source, _ in samples.identifiers[0]}
    new_samples = read_sample_table(make_image_files(format_path(0, 4)), ["a"], known_groups=known_sources)
    assert new_samples.identifiers == samples.identifiers[:1]


@pytest.mark.parametrize("column", ["MRN", "患者", "", "age"])
@pytest.mark.parametrize("labels", [None, "aabb", "ab"], ids=["one class", "two images a class", "one image a class"])
def test_id_column_is_found_regardless_of_name_and_classes(column, labels):
    frame, patients = make_cohort(20, view_count=len(labels or "ab"))
    frame[column] = patients
    if labels:
        frame["label"] = np.resize(list(labels), len(frame))
    assert_groups_equal(detect(frame, draw_features(patients)), patients)


def test_attributes_of_patients_do_not_merge_patients():
    frame, patients = make_cohort(60)
    generator = np.random.default_rng(1)
    for name, value_count in {"sex": 2, "site": 6, "age": 30}.items():
        frame[name] = generator.integers(value_count, size=60)[patients]
    frame["variant"] = patients % 8
    samples = detect(frame.assign(code=patients), draw_features(patients))
    assert_groups_equal(samples, patients)
    assert samples.group_source == "column code"


@pytest.mark.parametrize("seed", range(10))
def test_irrelevant_columns_names_and_order_are_not_groups(seed):
    frame, patients = make_cohort(10)
    generator = np.random.default_rng(seed)
    frame["image"] = [f"{label}/{row // 4}/s{row % 3}_{row:03}.png" for row, label in enumerate(frame.label)]
    for value_count in (2, 5, 12, 30):
        frame[f"column{value_count}"] = generator.integers(value_count, size=len(frame))
    assert_no_groups(detect(frame, draw_features(generator.permutation(patients), seed=seed)))


def test_duplicates_are_evidence_for_ids_but_not_for_attributes():
    frame, patients = make_cohort(24)
    features = draw_features(patients)
    assert_no_groups(detect(frame.assign(site=patients % 6), features, duplicate_groups=patients))
    assert_groups_equal(detect(frame.assign(code=patients), features, duplicate_groups=patients), patients)


def test_counter_with_a_few_copies_is_not_an_id():
    originals = np.arange(80) % 60
    names = [f"{original}{' copy' if row >= 60 else ''}.png" for row, original in enumerate(originals)]
    frame = pd.DataFrame({"image": names, "label": originals % 2})
    assert_no_groups(detect(frame, draw_features(originals), duplicate_groups=originals))


@pytest.mark.parametrize("name_format", ["{number}.png", "m{mouse}_{number}.png", "cage {mouse}/{number}.png"])
@pytest.mark.parametrize("has_both_classes", [False, True])
def test_few_values_give_question_whose_options_settle_it(name_format, has_both_classes):
    frame, mice = make_cohort(8, view_count=8)
    if has_both_classes:
        frame["label"] = np.resize(["a", "b"], len(frame))
    if "mouse" not in name_format:
        frame["mouse_id"] = mice
    frame["image"] = [name_format.format(mouse=mouse, number=row * 37 % 64) for row, mouse in enumerate(mice)]
    features = draw_features(mice)
    use_options, ignore_options = parse_choices(detect(frame, features).group_question)
    assert_groups_equal(detect(frame, features, **use_options), mice)
    assert_no_groups(detect(frame, features, **ignore_options))


def test_coarser_ids_merge_lesions_but_not_patients():
    frame, lesions = make_cohort(48, view_count=2)
    donors = lesions % 12
    frame["donor"] = donors
    features = draw_features(lesions, donors)
    assert_groups_equal(detect(frame.assign(lesion_id=lesions), features), donors)
    assert_groups_equal(detect(frame.assign(lesion_id=lesions), features, group_column="lesion_id"), lesions)
    assert_groups_equal(detect(frame.assign(patient=lesions), features), lesions)


def test_view_that_is_crossed_with_patients_is_not_a_group():
    frame, patients = make_cohort(12, view_count=12)
    views = np.arange(len(frame)) % 12
    assert_groups_equal(detect(frame.assign(view=views, code=patients), draw_features(patients, views)), patients)


def test_lesion_counter_does_not_hide_donors():
    frame, donors = make_cohort(24)
    frame = frame.assign(lesion_no=np.resize([1, 1, 2, 3], len(frame)), donor=donors)
    features = draw_features(donors)
    use_options, _ = parse_choices(detect(frame, features).group_question)
    assert_groups_equal(detect(frame, features, **use_options), donors)


def test_ids_only_in_first_rows_are_filled_downward():
    frame, patients = make_cohort(12)
    frame["Tier"] = np.where(frame.index % 4, "", patients.astype(str))
    assert_groups_equal(detect(frame, draw_features(patients)), patients)


def make_videos(video_count, name_format):
    """Return a table of videos of 13 frames under one counter, the video of each frame, and drifting features."""
    videos = np.arange(13 * video_count) // 13
    names = [name_format.format(index) for index in range(len(videos))]
    frame = pd.DataFrame({"image": names, "label": np.where(2 * videos < video_count, "a", "b")})
    steps = np.random.default_rng(1).normal(size=(video_count, 13, FEATURE_COUNT))
    return frame, videos, 2 * draw_features(videos) / 3 + steps.cumsum(1).reshape(len(videos), -1) / 2


@pytest.mark.parametrize("name_format", ["frame{}.png", "{:05}.png", "{}"])
def test_runs_never_divide_a_video(name_format):
    frame, videos, features = make_videos(20, name_format)
    samples = detect(frame, features)
    assert samples.group_question is None
    assert len(set(samples.group_ids)) >= 10
    assert (pd.Series(samples.group_ids).groupby(videos).nunique() == 1).all()


def test_gradual_drift_within_classes_gives_no_question():
    indices = np.arange(60)
    frame = pd.DataFrame({"image": [f"{index}.png" for index in indices], "label": np.array(["a", "b"])[indices // 30]})
    features = indices[:, None] % 30 * np.random.default_rng(0).normal(size=FEATURE_COUNT) + draw_features(indices) / 9
    assert_no_groups(detect(frame, features))


def test_few_runs_give_question_whose_options_settle_it():
    frame, videos, features = make_videos(6, "frame{}.png")
    use_options, ignore_options = parse_choices(detect(frame, features).group_question)
    assert use_options == {"group_pattern": "runs"}
    assert_groups_equal(detect(frame, features, **use_options), videos)
    assert_no_groups(detect(frame, features, **ignore_options))


def test_predefined_split_is_kept_unless_it_divides_most_groups():
    frame, patients = make_cohort(20)
    frame["code"] = patients
    features = draw_features(patients)
    is_test = (patients >= 16) | (frame.index == 0)
    assert_groups_equal(detect(frame.assign(split=np.where(is_test, "test", "train")), features), patients)

    frame["split"] = np.where(frame.index % 4, "train", "test")
    use_options, ignore_options = parse_choices(detect(frame, features).group_question)
    samples = detect(frame, features, **use_options)
    assert_groups_equal(samples, patients)
    assert not samples.predefined_splits
    assert detect(frame, features, **ignore_options).predefined_splits == list(frame.split)


@pytest.mark.parametrize("class_count", [2, 100])
def test_sample_of_large_set_contains_siblings(class_count, monkeypatch):
    monkeypatch.setattr(neighbor_test, "SAMPLE_SIZE", 64)
    frame, patients = make_cohort(500, view_count=2)
    frame = frame.assign(label=(patients % class_count).astype(str), code=patients)
    assert_groups_equal(detect(frame, draw_features(patients)), patients)


def test_boundary_distances_equal_definition():
    points = np.random.default_rng(0).normal(size=(20, 3))
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    expected = [
        min(distances[left, right] for left in range(boundary) for right in range(boundary, 20) if right - left <= 4)
        for boundary in range(1, 20)
    ]
    np.testing.assert_allclose(_compute_boundary_distances(points, points, 4), expected)


@pytest.mark.parametrize("shape", [(1, 1, 9), (1, 40, 30), (3, 16, 16), (20, 8, 8)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_appearance_separates_patients_for_any_channels(shape, dtype):
    frame, patients = make_cohort(12)
    generator = torch.Generator().manual_seed(0)
    colors = 200 * torch.rand(12, shape[0], 1, 1, generator=generator)
    images = colors[patients] + torch.rand(12, *shape, generator=generator)[patients] * 40
    images += 4 * torch.rand(images.shape, generator=generator)
    features = compute_appearance_features(images.to(dtype))
    assert_groups_equal(detect(frame.assign(code=patients), features), patients)
    assert_no_groups(detect(frame.assign(code=patients), compute_appearance_features(0 * images.to(dtype))))
