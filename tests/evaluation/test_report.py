import base64
import dataclasses
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from torchsig.data.duplicates.search import DuplicatePair
from torchsig.evaluation.curves import Curve
from torchsig.evaluation.report import Report, Result
from torchsig.evaluation.scores import score
from torchsig.tasks.classification.report import render_classification_report


class ParsedPage(HTMLParser):
    """The elements of an HTML document, and its text with normalized whitespace."""

    def __init__(self, document):
        super().__init__()
        self.elements = []
        self.text_fragments = []
        self.feed(document)
        self.text = " ".join("".join(self.text_fragments).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.text_fragments.append(data)

    def find_elements(self, tag):
        """Return the attributes of each element with this ``tag``."""
        return [attributes for element_tag, attributes in self.elements if element_tag == tag]


def make_thumbnail(image_name):
    """Return a uniform image whose gray level encodes the number at the start of ``image_name``."""
    image_number = int(image_name.split(".")[0])
    return Image.new("L", (600, 300), image_number % 6 * 50)


def render_page(*model_predictions, curves=(), model_name="model", **report_fields):
    results = [
        Result(name=f"{model_name}{index}", predictions=predictions, scores=score(predictions), curves=list(curves))
        for index, predictions in enumerate(model_predictions)
    ]
    report = Report(
        title="Title",
        results=results,
        split_description="Split by lesion.",
        training_description="Trained on all images.",
        notes=["A note."],
        is_leaking=False,
        load_thumbnail=make_thumbnail,
    )
    return ParsedPage(render_classification_report(dataclasses.replace(report, **report_fields)))


@pytest.mark.parametrize("class_count", [2, 7, 24, 130])
def test_report_describes_evaluation_and_is_self_contained(make_noisy_predictions, class_count):
    predictions = make_noisy_predictions([f"class{index}" for index in range(class_count)])
    scores = score(predictions)
    page = render_page(predictions)

    lower_bound, upper_bound = scores["intervals"]["balanced_accuracy"]
    interval_text = f"95% confidence interval {lower_bound:.1%} to {upper_bound:.1%}"
    assert f"Balanced accuracy {scores['balanced_accuracy']:.1%} {interval_text}" in page.text
    for text in ["Split by lesion.", "Trained on all images.", "A note.", "not a medical device", *predictions.classes]:
        assert text in page.text
    assert "leak" not in page.text.lower()
    assert "Model comparison" not in page.text

    # Each plotted class has a ROC line and a precision-recall line. The calibration chart has a single line.
    plotted_class_count = 1 if class_count == 2 else class_count
    data_lines = [path for path in page.find_elements("path") if path.get("class") == "line"]
    assert len(data_lines) == 2 * plotted_class_count + 1
    assert not page.find_elements("script")
    assert not page.find_elements("link")
    assert all(image["src"].startswith("data:") for image in page.find_elements("img"))
    element_ids = [attributes["id"] for _, attributes in page.elements if "id" in attributes]
    assert len(set(element_ids)) == len(element_ids)
    assert {element["href"].removeprefix("#") for element in page.find_elements("use")} <= set(element_ids)


def test_leakage_warning_precedes_scores(make_noisy_predictions):
    text = render_page(make_noisy_predictions("ab"), is_leaking=True).text
    assert text.startswith("LEAKING")
    assert text.index("Data leakage.") < text.index("Balanced accuracy, with data leakage")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["<b>x</b>", '"><b x="', r"$\x{$", "_a", "黑色素瘤", "{{ 1 + 1 }}", "items"])
def test_report_renders_names_as_literal_text(make_noisy_predictions, name):
    predictions = make_noisy_predictions([name, "benign"])
    predictions = dataclasses.replace(predictions, images=[image + name for image in predictions.images])
    page = render_page(
        predictions,
        predictions,
        curves=[Curve(name, name, [1, 2], {name: [1, 2]})],
        model_name=name,
        title=name,
        split_description=name,
        notes=[name],
        duplicates=[DuplicatePair((f"1.{name}", f"2.{name}"), (name, "benign"))],
    )
    assert not page.find_elements("b")
    class_scores = score(predictions)["per_class"][name]
    assert f"{name} {class_scores['auc']:.3f}" in page.text
    training_chart = page.find_elements("svg")[-1]
    assert training_chart["aria-label"] == name
    assert all(image["alt"].endswith(name) for image in page.find_elements("img"))


def test_error_gallery_shows_most_confident_error_per_group(make_predictions):
    confidences = np.array([0.6, 0.99, 0.9, 0.8, 0.7])
    probabilities = np.column_stack([confidences, 1 - confidences])
    images = render_page(make_predictions("ab", "babbb", probabilities, groups=[0, 1, 2, 2, 3])).find_elements("img")
    assert [image["alt"] for image in images] == ["2.png", "4.png", "0.png"]
    data_url = images[0]["src"]
    _media_type, encoded_jpeg = data_url.split(",")
    thumbnail = Image.open(io.BytesIO(base64.b64decode(encoded_jpeg)))
    assert thumbnail.size == (224, 112)
    assert thumbnail.getpixel((5, 5)) == (100, 100, 100)


def test_report_lists_highest_misclassification_rates(make_predictions):
    page = render_page(make_predictions("abc", "babbb", np.eye(3)[[0, 0, 0, 0, 0]]))
    assert "100.0% of b predicted as a (4)" in page.text


def test_model_comparison_is_sorted_by_balanced_accuracy(make_predictions):
    page = render_page(make_predictions("ab", "ab", np.eye(2)[[0, 0]]), make_predictions("ab", "ab", np.eye(2)))
    assert page.text.index("model1 100.0%") < page.text.index("model0 50.0%")


def test_report_lists_unseen_and_untested_classes(make_predictions):
    text = render_page(make_predictions("ab", ["a", "new"], np.eye(2))).text
    assert "counted as errors (1 of 2 predictions): new." in text
    assert "excluded from the means: b." in text


def test_report_renders_single_correct_prediction(make_predictions):
    assert "Every test image was classified correctly" in render_page(make_predictions("ab", "a", [[1, 0]])).text


def test_binary_report_shows_each_metric_once(make_predictions):
    probabilities = [[0.8, 0.2]] * 6 + [[0.3, 0.7]] * 3 + [[0.6, 0.4]]
    text = render_page(make_predictions(["bad", "good"], ["bad"] * 7 + ["good"] * 3, probabilities)).text
    assert "Sensitivity85.7%" in text
    assert "Specificity66.7%" in text
    assert "Positive class: bad" in text
    # The negative predictive value is also 2/3.
    assert text.count("66.7%") == 2
    assert text.count("80.0%") == 1
    assert "one-vs-rest" not in text.lower()
    assert "Macro" not in text


def test_report_shows_duplicates_and_lists_label_conflicts(make_predictions):
    duplicates = []
    for index in range(20):
        labels = ("a", "b") if index % 2 == 1 else ("a", "a")
        duplicates.append(DuplicatePair((f"{index}.png", f"{index + 50}.png"), labels))
    page = render_page(make_predictions("ab", "ab", np.eye(2)), duplicates=duplicates)
    assert len(page.find_elements("img")) == 12
    assert "conflicting labels (10)" in page.text
    for index, pair in enumerate(duplicates):
        _original_name, duplicate_name = pair.images
        is_listed = f"{duplicate_name} has the label b" in page.text
        assert is_listed == (index % 2 == 1)
