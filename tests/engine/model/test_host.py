"""Start-up under the host's limits and faults: cgroups and the GPU driver."""

import sys

import psutil
import pytest
import torch

from sharpserve.engine.model import cgroups, devices
from sharpserve.engine.model.devices import limit_threads_to_cpu_quota, select_devices
from sharpserve.engine.model.memory import measure_free_memory
from sharpserve.errors import StartupError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="These limits are Linux's.")

CPU = torch.device("cpu")
GIB = 2**30
OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver by "
    "downloading and installing a new version"
)


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write_files(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT_DIRECTORY", tmp_path)
    return write_files


@pytest.fixture
def large_host(monkeypatch):
    """It has 500 GiB available, and this process's RSS is 1 GiB."""
    host = psutil.virtual_memory()._replace(available=500 * GIB)
    usage = psutil.Process().memory_info()._replace(rss=GIB, vms=3 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: usage)


@pytest.mark.usefixtures("large_host")
@pytest.mark.parametrize(
    ("membership", "files", "expected_gib"),
    [
        ("4:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": 8 * GIB}, 7),
        ("4:memory:/jobs/a", {"memory/jobs/memory.limit_in_bytes": 8 * GIB}, 7),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 500),
        (
            "4:memory:/",
            {
                "memory/memory.limit_in_bytes": 8 * GIB,
                "memory/memory.stat": f"shmem 1\ntotal_rss {2 * GIB}\ntotal_shmem {GIB}\ntotal_cache {GIB}",
            },
            5,
        ),
        ("0::/", {"memory.max": 8 * GIB, "memory.stat": f"anon {3 * GIB}\nfile {4 * GIB}"}, 5),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 8 * GIB, "c/memory.max": 2 * GIB}, 7),
        ("0::/a", {"a/memory.max": 8 * GIB, "a/memory.high": 4 * GIB}, 3),
        ("0::/", {"memory.max": GIB // 2}, 0),
    ],
)
def test_free_memory_respects_every_cgroup_limit(write_cgroups, membership, files, expected_gib):
    write_cgroups(membership, files)
    assert measure_free_memory(CPU, 0.9) == expected_gib * GIB


@pytest.mark.usefixtures("large_host", "write_cgroups")
def test_free_memory_respects_an_address_space_limit(monkeypatch):
    limits = {psutil.RLIMIT_AS: 8 * GIB}
    monkeypatch.setattr(
        psutil.Process, "rlimit", lambda _, name: [limits.get(name, psutil.RLIM_INFINITY)] * 2
    )
    assert measure_free_memory(CPU, 0.9) == 5 * GIB


@pytest.mark.parametrize(
    ("membership", "files", "omp_num_threads", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, "", [3]),
        ("2:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, "", [1]),
        ("2:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, "", []),
        ("0::/", {"cpu.max": "200000 100000"}, "8", []),
    ],
)
def test_threads_follow_the_cpu_quota(
    write_cgroups, monkeypatch, membership, files, omp_num_threads, expected
):
    write_cgroups(membership, files)
    thread_counts = []
    monkeypatch.setenv("OMP_NUM_THREADS", omp_num_threads)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    limit_threads_to_cpu_quota()
    assert thread_counts == expected


@pytest.fixture
def fail_cuda(monkeypatch):
    def patch_init(message, error_type=RuntimeError):
        def init():
            raise error_type(message)

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", init)

    return patch_init


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:1"])
@pytest.mark.parametrize(
    ("message", "cause"),
    [(OLD_DRIVER, "found version 11040"), ("Error 803: system has unsupported display driver", "Error 803")],
)
def test_a_faulty_gpu_driver_is_a_startup_error(fail_cuda, device, message, cause):
    fail_cuda(message)
    with pytest.raises(StartupError, match=f"{cause}.*--device cpu"):
        select_devices(device)


def test_the_cpu_is_selected_if_there_is_no_gpu_or_none_is_requested(fail_cuda, monkeypatch):
    fail_cuda("Found no NVIDIA driver on your system.")
    assert select_devices("auto") == [CPU]
    fail_cuda(OLD_DRIVER)
    assert select_devices("cpu") == [CPU]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert select_devices("auto") == [CPU]


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_cpu_build_of_torch_warns_once_if_there_is_a_gpu(fail_cuda, monkeypatch, tmp_path, caplog, has_gpu):
    fail_cuda("Torch not compiled with CUDA enabled", AssertionError)
    monkeypatch.setattr(devices, "NVIDIA_DEVICE_FILE", tmp_path / "nvidiactl")
    if has_gpu:
        devices.NVIDIA_DEVICE_FILE.touch()
    devices._warn_cpu_only_build.cache_clear()
    assert [select_devices(name) for name in ("cpu", "auto", "auto")] == [[CPU]] * 3
    assert caplog.text.count("built without CUDA") == has_gpu
