import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def fixture_directories(tmp_path_factory):
    """The directory of each released format's files, by version."""
    format_2_directory = tmp_path_factory.mktemp("format-2")
    with tarfile.open(Path(__file__).with_name("format-2") / "fixtures.tar.xz") as archive:
        archive.extractall(format_2_directory, filter="data")
    return {1: Path(__file__).with_name("format-1"), 2: format_2_directory}
