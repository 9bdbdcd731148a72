"""The package's layout, and its wheel."""

import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_no_package_has_more_than_15_modules():
    module_counts = Counter(path.parent for path in (ROOT / "sharpserve").rglob("*.py"))
    [(directory, module_count)] = module_counts.most_common(1)
    assert module_count <= 15, directory


@pytest.mark.slow
def test_the_wheel_contains_every_source_file_and_the_command(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    [path] = tmp_path.glob("*.whl")
    files = (file for file in (ROOT / "sharpserve").rglob("*") if file.is_file() and file.suffix != ".pyc")
    with zipfile.ZipFile(path) as wheel:
        assert {file.relative_to(ROOT).as_posix() for file in files} <= set(wheel.namelist())
        [entry_points] = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
        assert b"sharpserve = sharpserve.cli:app" in wheel.read(entry_points)
