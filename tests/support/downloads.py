"""Stands in for the Hub's cache."""

import shutil

import pytest
from huggingface_hub import get_session

COMMIT = "1" * 40


def put_in_cache(folder, cache, name, branch="main"):
    """Lay a folder's files out as a download of the repository `name` leaves them. Returns their new folder."""
    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / branch).write_text(COMMIT)
    return shutil.copytree(folder, repository / "snapshots" / COMMIT)


def forbid_requests(monkeypatch):
    """Send nothing to the Hub, and fail the test if it would have asked for a repository named some/..."""

    def refuse(client, request, **options):
        if "/some/" in str(request.url):
            pytest.fail(f"{request.url} was asked for")
        raise ConnectionError  # huggingface_hub makes requests of its own

    monkeypatch.setattr(type(get_session()), "send", refuse)
