"""Write docs/api.md from the docstrings: ``python -m docs.build_api``."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torchsig
from torchsig.commands.runs import Run
from torchsig.data.feature_files import read_features
from torchsig.data.images import read_image
from torchsig.evaluation.evidence import evidence_map
from torchsig.onnx import export_onnx
from torchsig.sklearn import DescriptorTransformer
from torchsig.training import ImageData, ImageModel

OUTPUT_PATH = Path(__file__).with_name("api.md")
INTRODUCTION = "# API reference\n\n`python -m docs.build_api` builds this page from the docstrings."
TOPIC_BY_PACKAGE = {
    "layers": "Layers",
    "descriptors": "Descriptors",
    "heads": "Heads",
    "commands": "Training and commands",
}
DEFAULT_TOPIC = "Models, files and errors"
SECTION_TITLES = ("Args:", "Attributes:", "Raises:", "Returns:")
# The documented members of the classes that also have members for the library's own use.
PUBLIC_MEMBERS = {
    ImageData: {"classes", "files"},
    ImageModel: {"load_from_checkpoint", "trained", "descriptor", "trains_on_images", "forward", "predict_step"},
}


def collect_public_objects() -> dict[str, dict[str, Any]]:
    """Return the objects of each topic by their import path."""
    topics: dict[str, dict[str, Any]] = {topic: {} for topic in (*TOPIC_BY_PACKAGE.values(), DEFAULT_TOPIC)}
    for name in torchsig.__all__:
        public_object = getattr(torchsig, name)
        package_name = public_object.__module__.split(".")[1]
        topics[TOPIC_BY_PACKAGE.get(package_name, DEFAULT_TOPIC)][f"torchsig.{name}"] = public_object
    topics[TOPIC_BY_PACKAGE["commands"]] |= {
        "torchsig.training.ImageModel": ImageModel,
        "torchsig.training.ImageData": ImageData,
        "torchsig.commands.runs.Run": Run,
    }
    topics[DEFAULT_TOPIC]["torchsig.data.images.read_image"] = read_image
    for public_object in (read_features, export_onnx, evidence_map, DescriptorTransformer):
        topics[DEFAULT_TOPIC][f"{public_object.__module__}.{public_object.__name__}"] = public_object
    functional = torchsig.functional
    topics["Functions"] = {f"torchsig.functional.{name}": getattr(functional, name) for name in functional.__all__}
    return topics


def format_signature(name: str, function: Callable[..., Any]) -> str:
    """Return the signature of ``function`` with its defaults and without annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def convert_to_markdown(text: str) -> str:
    """Return ``text`` as one line of Markdown, with its special characters escaped outside code spans."""
    spans = " ".join(text.split()).replace("``", "`").split("`")
    spans[::2] = [re.sub(r"([*<\[])", r"\\\1", span) for span in spans[::2]]
    return re.sub("::$", ":", "`".join(spans))


def format_docstring(documented_object: Any) -> Iterator[str]:
    """Yield the Markdown paragraphs of a Google-style docstring."""
    for block in (inspect.getdoc(documented_object) or "").split("\n\n"):
        title, _, body = block.partition("\n")
        if block.startswith("    "):
            yield f"```text\n{textwrap.dedent(block)}\n```"
        elif title not in SECTION_TITLES:
            yield convert_to_markdown(block)
        elif title == "Returns:":
            yield f"Returns: {convert_to_markdown(body)}"
        else:
            if title != "Args:":
                yield title
            entries = [entry.partition(": ") for entry in re.split(r"\n(?=\S)", textwrap.dedent(body))]
            yield "\n".join(f"- `{name}`: {convert_to_markdown(description)}" for name, _, description in entries)


def format_members(cls: type) -> Iterator[str]:
    """Yield the paragraphs of the public properties and methods that ``cls`` itself documents."""
    for name, attribute in vars(cls).items():
        if name.startswith("_") or name not in PUBLIC_MEMBERS.get(cls, {name}):
            continue
        member = getattr(cls, name) if isinstance(attribute, classmethod) else attribute
        is_property = isinstance(member, property | cached_property)
        if (is_property or inspect.isroutine(member)) and member.__doc__:
            summary, *details = format_docstring(member)
            yield f"**`.{name if is_property else format_signature(name, member)}`** {summary}"
            yield from details


def format_entry(import_path: str, public_object: Any) -> Iterator[str]:
    """Yield the paragraphs of a function or a class."""
    is_class = inspect.isclass(public_object)
    yield f"### {import_path}"
    if not (is_class and issubclass(public_object, Exception)):
        signature = format_signature(public_object.__name__, public_object.__init__ if is_class else public_object)
        yield f"```text\n{textwrap.fill(signature, 120, subsequent_indent='    ')}\n```"
    yield from format_docstring(public_object)
    if is_class:
        yield from format_members(public_object)


def build_page() -> str:
    """Return the contents of docs/api.md."""
    topics = collect_public_objects()
    index_lines = []
    for topic, objects in topics.items():
        links = [f"[{path.rpartition('.')[2]}](#{path.replace('.', '').lower()})" for path in objects]
        index_lines.append(f"- {topic}: {', '.join(links)}")
    paragraphs = [INTRODUCTION, "\n".join(index_lines)]
    for topic, objects in topics.items():
        paragraphs.append(f"## {topic}")
        for import_path, public_object in objects.items():
            paragraphs += format_entry(import_path, public_object)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(build_page(), encoding="utf-8")
