"""Selection and validation of label columns, and the errors for ambiguous input."""

import pytest

from torchsig.errors import InputError


@pytest.mark.parametrize(
    ("table", "label_column"),
    [
        ("image,NV,MEL,UNK|a,0.0,1.0,0.0|b,1.0,0.0,0.0|c,1e0,0,0", None),
        ("image;NV;MEL;UNK|a;0,0;1,0;0,0|b;TRUE;FALSE;FALSE|c;1;;|Total;2;1;0", None),
        ("image,age,NV,MEL,UNK,score_weight,validation_weight|a,60,0,1,0,1,0|b,5,1,0,0,1,0|c,1,1,0,0,1,1", None),
        ("image,male,NV,MEL,UNK,checked|a,1,0,1,0,1|b,1,1,0,0,1|c,0,1,0,0,1", None),
        ("image,NV,MEL,UNK|a,,X,|b,x,,|c,✓,,-", None),
        ("image,NV,MEL,UNK,is_test|a,0,1,0,1|b,1,0,0,0|c,1,0,0,0", None),
        ("image,x,y,NV,MEL,UNK|a,5,5,0,1,0|b,6,7,1,0,0|c,7,9,1,0,0", None),
        ("image,f,m,NV,MEL,UNK|a,1,0,0,1,0|b,1,0,1,0,0|c,0,1,1,0,0", "nv, mel, unk"),
    ],
)
def test_one_hot_columns_are_decoded(build_test_samples, table, label_column):
    samples = build_test_samples("a.png b.png c.png", table, label_column=label_column)
    assert samples.targets == ["MEL", "NV", "NV"]
    assert (samples.declared_classes, samples.classes) == (["NV", "MEL", "UNK"], ["NV", "MEL"])
    assert "Classes with no images, dropped (1): UNK." in samples.notes


@pytest.mark.parametrize(
    ("table", "table_options", "expected_message"),
    [
        (None, {}, "not in one directory per class"),
        (None, {"label_column": "dx"}, "requires a table"),
        (None, {"label_column": "none"}, "requires a table"),
        ("image,age,sex|a,1,f|b,2,m", {}, r"no usable label column .*image, age, sex.*label_column"),
        ("image,dx|a,x", {"label_column": "kind"}, "no column kind"),
        ("image,dx|a,x", {"image_column": "scan"}, "no column scan"),
        ("image,dx|a,x", {"group_column": "patient"}, "no column patient"),
        ("image,dx|a,x", {"group_pattern": "("}, "not a regular expression"),
        ("image,dx|a,x", {"group_pattern": "z"}, "matches no file name"),
        ("image,dx|y,x|z,x", {}, r"Column image has y, z, but the files are a\.png"),
        ("left,right,dx|a,b,x|b,a,y", {}, "Several columns .* left, right"),
        ("image,dx,dx|a,x,y", {}, "2 different columns named dx"),
        ("image,dx|a,Mel|b,mel", {}, "'Mel'.*'mel'"),
        ("image,dx|a,mel.|b,mel", {}, r"'mel\.'.*'mel'"),
        ("image,dx|a,1.0|b,1", {}, r"'1\.0'.*'1'"),
        ('image,dx|a,"x|b,y', {}, "Line 2 .* unclosed quote"),
        ('image,dx|a,"x|b,y"', {}, "Line 2 .* line break"),
        ("image,dx|a,x|a,y", {}, "conflicting labels"),
        ("image,dx,split|a,x,train|b,y,tset", {}, "Line 3 .* 'tset'"),
        ("image,MEL,SK|a,1,0|b,0,0", {}, "Line 3 .* sets none .*unmarked_class"),
        ("image,f,m,age,MEL,NV|a,1,0,5,1,0|b,0,1,6,0,1", {}, "name the class columns"),
        ("image,MEL,SK|a,1,0|b,0,0", {"label_column": "MEL,SK"}, "unmarked_class"),
        ("image,MEL,SK|a,x,|b,,", {"label_column": "MEL,SK"}, "unmarked_class"),
        ("image,grade,male,female|a,1,1,0|b,1,0,1", {}, "label_column='grade' or label_column='male,female'"),
        ("image,dx,is_test|a,x,1|a,x,0|b,y,maybe", {}, "Line 4 .* 'maybe'"),
        ("image,dx|a,x|b,#N/A", {}, "Line 3 .*missing_labels='#N/A'"),
        ("image,dx|a,x|b,nan", {"label_column": "dx"}, "missing_labels='nan'"),
        ("image,diagnosis,target|a,x,1|b,Unknown,0", {}, "label_column='target'"),
        ("image,diagnosis,target|a,NA,1|b,,0", {}, "label_column='target'"),
        ("image,dx,run1,run2|a,x,train,test|b,y,test,train", {}, "different splits .*split_column"),
        ("image,MEL,NV|a,1,1|b,0,1", {"label_column": "MEL,NV"}, "Line 2 .* MEL=1, NV=1"),
        ("image,MEL,NV|a,0.7,0|b,0,1", {"label_column": "MEL,NV"}, r"MEL=0\.7"),
    ],
)
def test_ambiguous_input_raises_error_with_cause(build_test_samples, table, table_options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_test_samples("a.png b.png", table, **table_options)


@pytest.mark.parametrize(
    ("missing_labels", "expected_labels"), [("Unknown,#N/A", ["x"]), ("none", ["x", "unknown", "#N/A"])]
)
def test_missing_labels_option_resolves_placeholders(build_test_samples, missing_labels, expected_labels):
    samples = build_test_samples("a.png b.png c.png", "image,dx|a,x|b,unknown|c,#N/A", missing_labels=missing_labels)
    assert samples.targets == expected_labels


def test_unmarked_rows_become_a_class_or_are_excluded(build_test_samples):
    image_names = "a.png b.png c.png"
    table = "image,MEL,SK|a,1,0|b,0,0|c,0,1"
    samples = build_test_samples(image_names, table, unmarked_class="NV")
    assert samples.declared_classes == ["MEL", "SK", "NV"]
    assert samples.targets == ["MEL", "NV", "SK"]
    assert build_test_samples(image_names, table, missing_labels="unmarked").targets == ["MEL", "SK"]


def test_numbers_and_colors_with_hash_sign_are_not_placeholders(build_test_samples):
    samples = build_test_samples("a.png b.png c.png", "image,label|a,#1|b,#2|c,#ff0000")
    assert samples.classes == ["#1", "#2", "#ff0000"]


def test_continuous_labels_are_rejected(build_test_samples):
    image_names = " ".join(f"s{row}.png" for row in range(20))
    rows = "".join(f"|s{row},{row / 7}" for row in range(20))
    with pytest.raises(InputError, match="continuous"):
        build_test_samples(image_names, f"image,target{rows}")
