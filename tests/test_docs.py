"""The documentation's code blocks run, its links resolve, and its API reference is current."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from docs import build_api
from tests.support import REPOSITORY_ROOT
from torchsig.commands.demo import write_demo_images

PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
PYTHON_PAGE_PATHS = [path for path in PAGE_PATHS if "```python" in path.read_text(encoding="utf-8")]
CODE_BLOCK_PATTERN = re.compile(r"^( *)```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
LINK_PATTERN = re.compile(r'(?:\]\(|(?:src|href)=")([^)"\s]+)')


def compile_python_blocks(page_path):
    """Yield a code object for each Python block, padded so that tracebacks show line numbers of the page."""
    text = page_path.read_text(encoding="utf-8")
    for match in CODE_BLOCK_PATTERN.finditer(text):
        indent, language, source = match.groups()
        if language == "python":
            source = re.sub(f"(?m)^{indent}", "", source)
            line_offset = text.count("\n", 0, match.start(3))
            yield compile("\n" * line_offset + source, str(page_path), "exec")


def read_without_code_blocks(page_path):
    return CODE_BLOCK_PATTERN.sub("", page_path.read_text(encoding="utf-8"))


def find_anchors(page_path):
    headings = re.findall(r"(?m)^#+ (.+)$", read_without_code_blocks(page_path))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken_link(link, page_path):
    """Return whether the file or anchor of ``link`` is missing. External URLs are not checked."""
    url = urlsplit(link)
    if url.scheme:
        return False
    target_path = page_path.parent / unquote(url.path) if url.path else page_path
    if not target_path.exists():
        return True
    if url.fragment and target_path.suffix == ".md":
        return url.fragment not in find_anchors(target_path)
    return False


def find_broken_links(page_path):
    text_without_code = re.sub(r"`[^`\n]*`", "", read_without_code_blocks(page_path))
    return [link for link in LINK_PATTERN.findall(text_without_code) if is_broken_link(link, page_path)]


@pytest.mark.usefixtures("isolated_environment")
@pytest.mark.parametrize("page_path", PYTHON_PAGE_PATHS, ids=lambda path: path.name)
def test_python_blocks_run(page_path):
    text = page_path.read_text(encoding="utf-8")
    if "runs/demo/images" in text:
        write_demo_images(Path("runs/demo/images"))
    code_blocks = list(compile_python_blocks(page_path))
    assert len(code_blocks) == text.count("```python")
    namespace = {"__name__": "__main__"}
    for code_block in code_blocks:
        exec(code_block, namespace)


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_links_and_images_resolve(page_path):
    assert find_broken_links(page_path) == []


def test_find_broken_links_detects_missing_anchors_and_files(tmp_path):
    page_path = tmp_path / "page.md"
    page_path.write_text("# A `b`, c\n[good](#a-b-c) [good](page.md) `x[0](1)` [bad](page.md#b) ![bad](missing.png)")
    assert find_broken_links(page_path) == ["page.md#b", "missing.png"]


def test_api_reference_is_up_to_date():
    assert build_api.OUTPUT_PATH.read_text(encoding="utf-8") == build_api.build_page(), "Run python -m docs.build_api"
