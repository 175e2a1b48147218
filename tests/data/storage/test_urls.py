"""Removing credentials from URLs."""

import pytest

from torchsig.outputs.urls import redact_urls


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://key:se/cr+et@bucket/a.png", "s3://bucket/a.png"),
        ("sftp://user:p@ss@host:22/a.png", "sftp://host:22/a.png"),
        ("https://token@host/a.png?X-Amz-Signature=a/b&expires=1", "https://host/a.png"),
        ("simplecache::ftp://user:secret@host/a.zip", "simplecache::ftp://host/a.zip"),
        ("404, url='https://host/a.png?sig=secret', retrying", "404, url='https://host/a.png', retrying"),
    ],
)
def test_redact_urls_removes_credentials(text, expected):
    assert redact_urls(text) == expected


@pytest.mark.parametrize(
    "text", ["http://host:8000/a@2x.png", "s3://bucket/a:b@2x.png", "s3://bucket/shard-0?.tar", "runs/a?b=c@d"]
)
def test_redact_urls_preserves_text_without_credentials(text):
    assert redact_urls(text) == text
