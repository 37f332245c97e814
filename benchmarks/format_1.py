"""The library as it was in release 0.1.0, from this repository's history, to measure against."""

import io
import os
import subprocess
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

COMMIT = "0c9e05e"
REPOSITORY = Path(__file__).resolve().parent.parent


@contextmanager
def format_1(*, benchmarks: bool = False) -> Iterator[dict[str, str]]:
    """Yields an environment in which a child process imports that `temporal_once`.

    With `benchmarks`, and under `python -P`, it also imports that commit's benchmarks.
    """
    command = ["git", "archive", COMMIT, *([] if benchmarks else ["src"])]
    archive = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout
    with TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        yield os.environ | {"PYTHONPATH": os.pathsep.join([f"{folder}/src", folder])}
