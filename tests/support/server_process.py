"""A real `sharpserve serve` process. The client tests and the benchmarks use it too."""

import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"


def wait_until(condition, timeout=60):
    """Returns the condition's first true value. The timeout only keeps a broken test from hanging."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} seconds."
        time.sleep(0.02)
    return value


def read_metrics(url):
    """Every series by its full name, such as `sharpserve_requests_running{method="plain"}`."""
    with urllib.request.urlopen(f"{url}/metrics") as response:
        lines = [line.rpartition(" ") for line in response.read().decode().splitlines() if line[0] != "#"]
    return {name: float(value) for name, _, value in lines}


def sum_metric(metrics, name, label=""):
    """The sum of a metric's series that have `label`."""
    values = [
        value for key, value in metrics.items() if key.split("{")[0] == f"sharpserve_{name}" and label in key
    ]
    assert values, f"no metric {name} with {label}"
    return sum(values)


def is_idle(url):
    metrics = read_metrics(url)
    return not any(
        sum_metric(metrics, name) for name in ("requests_running", "requests_waiting", "kv_pages_used")
    )


@dataclass
class ServerProcess:
    process: subprocess.Popen
    log_file: Path
    url: str = ""

    @property
    def log(self):
        return self.log_file.read_text()

    def _find_ready_url(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        ready = re.search(r"Ready: .* at (\S+)/v1", self.log)
        return ready and ready[1]


@contextmanager
def start_server_process(model, *flags, python=sys.executable, env=None, entry_point=("-m", "sharpserve")):
    with tempfile.TemporaryDirectory() as directory:
        command = [python, *entry_point, "serve", model, "--port", "0", "--profile-dir", directory, *flags]
        log_file = Path(directory, "log")
        with log_file.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, env=env) as process:
            try:
                server = ServerProcess(process, log_file)
                # The timeout allows for a download of the model.
                server.url = wait_until(server._find_ready_url, timeout=600)
                yield server
            finally:
                process.kill()
