import tarfile

import pytest

from tests.compatibility.snapshots import FIXTURE_DIRECTORY


@pytest.fixture(scope="session")
def extracted_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_v1")
    with tarfile.open(FIXTURE_DIRECTORY / "files.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # added in Python 3.11.4
        archive.extractall(directory)
    return directory


@pytest.fixture(autouse=True)
def use_archive_as_working_directory(extracted_archive, monkeypatch):
    """The stored runs refer to their inputs by relative path."""
    monkeypatch.chdir(extracted_archive)
