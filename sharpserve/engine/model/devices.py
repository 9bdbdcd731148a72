"""Resolves --device to torch devices, and sizes torch's CPU thread pool."""

import logging
import math
import os
from functools import cache
from pathlib import Path

import torch

from sharpserve.engine.model.cgroups import read_cpu_quotas
from sharpserve.errors import StartupError

logger = logging.getLogger(__name__)

NVIDIA_DEVICE_FILE = Path("/dev/nvidiactl")  # Exists if the NVIDIA driver exposes a GPU.
# The errors of `torch.cuda.init` on a machine that has no GPU.
_NO_GPU_MESSAGES = ("Found no NVIDIA driver", "No CUDA GPUs are available", "No HIP GPUs are available")


def select_devices(name: str) -> list[torch.device]:
    """The devices that the model may be distributed over."""
    if name in ("auto", "cuda") and torch.cuda.is_available():
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if name == "auto" or name.startswith("cuda"):
        _check_gpu_driver()
    try:
        return [torch.empty(0, device="cpu" if name == "auto" else name).device]
    except (RuntimeError, AssertionError) as error:
        raise StartupError(f"The device {name!r} can't be used here. Try --device cpu.") from error


def _check_gpu_driver() -> None:
    """`torch.cuda.is_available` is False both without a GPU and with a faulty driver. `init` says which."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    try:
        torch.cuda.init()
    except AssertionError:  # A build of torch without CUDA.
        if NVIDIA_DEVICE_FILE.exists():
            _warn_cpu_only_build()
    except RuntimeError as error:
        if not any(message in str(error) for message in _NO_GPU_MESSAGES):
            cause = " ".join(str(error).partition("Please update")[0].split()).rstrip(".")
            raise StartupError(
                f"torch {torch.__version__} can't use this machine's GPU driver: {cause}. "
                "Update the driver, install a build of torch that matches it, or pass --device cpu."
            ) from error


@cache  # One warning per process.
def _warn_cpu_only_build() -> None:
    logger.warning(
        "This machine has an NVIDIA GPU, but torch %s is built without CUDA. Install a CUDA build to use it.",
        torch.__version__,
    )


def limit_threads_to_cpu_quota() -> None:
    """torch counts the host's cores. Threads beyond a cgroup's quota are throttled and stall each barrier."""
    quota = min(read_cpu_quotas(), default=math.inf)
    if quota < torch.get_num_threads() and not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(math.ceil(quota))
