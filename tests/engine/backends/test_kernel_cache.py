"""A fault in the CPU kernels' disk cache only costs a compilation."""

import errno
import runpy

import pytest
from numba.core.caching import IndexDataCacheFile

from sharpserve.engine.backends.cpu.kernels import are_kernels_available

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not are_kernels_available(), reason="The CPU kernels don't support this processor."),
]


def do_nothing(record_address):
    pass


@pytest.fixture
def compile_kernel(tmp_path, monkeypatch):
    """Compiles and runs a kernel, and returns whether it came from the cache."""
    from sharpserve.engine.backends.cpu.kernels import runtime

    def compile_and_run(function=do_nothing):
        runtime.Kernel(function)(0, 1)
        return bool(runtime._machine_code[-1].cache_hits)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return compile_and_run


@pytest.mark.parametrize(
    ("pattern", "corrupt"),
    [
        ("*.nbi", lambda content: b""),
        ("*.nbc", lambda content: content[:-50]),
        ("*.nbc", lambda content: content.replace(b"\x7fELF", bytes(4))),
    ],
)
def test_a_corrupt_entry_is_replaced(compile_kernel, tmp_path, pattern, corrupt):
    compile_kernel()
    [path] = tmp_path.rglob(pattern)
    path.write_bytes(corrupt(path.read_bytes()))
    assert [compile_kernel(), compile_kernel()] == [False, True]


def test_a_full_disk_only_disables_the_cache(compile_kernel, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", raise_disk_full)
    assert [compile_kernel(), compile_kernel()] == [False, False]


def test_an_unwritable_directory_only_disables_the_cache(compile_kernel, tmp_path):
    (tmp_path / "cache").touch()
    assert [compile_kernel(), compile_kernel()] == [False, False]


def test_identical_sources_in_different_directories_share_an_entry(compile_kernel, tmp_path):
    cache_hits = []
    for name, statement in ("first", "pass"), ("copy", "pass"), ("edited", "address += 1"):
        path = tmp_path / name / "kernel.py"
        path.parent.mkdir()
        path.write_text(f"def run_kernel(address):\n    {statement}\n")
        cache_hits.append(compile_kernel(runpy.run_path(path, run_name=__name__)["run_kernel"]))
    assert cache_hits == [False, True, False]


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_child_process_compiles_only_into_a_new_writable_cache(tmp_path, monkeypatch, is_writable):
    from sharpserve.engine.backends.cpu import compilation

    (tmp_path / "child_module.py").write_text(f"open({str(tmp_path / 'runs')!r}, 'a').write('x')")
    (tmp_path / "runs").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ("cache" if is_writable else "runs")))
    monkeypatch.setattr(compilation, "_LARGEST_MODULE", "child_module")
    monkeypatch.setattr(compilation, "_OTHER_MODULES", [])
    for _ in range(2):
        with compilation.compile_kernels():
            pass
    assert (tmp_path / "runs").read_text() == ("x" if is_writable else "")
