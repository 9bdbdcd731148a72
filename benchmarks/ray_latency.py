"""Ray's overhead: the same tiny model with and without `--replicas 1`. Run `make bench-ray`.

The model is tiny, so that the overhead is measurable. Each engine has one thread, and the runs alternate.
"""

import statistics
import tempfile

import typer

from benchmarks.support.prompts import PromptGenerator, create_random_prompts
from benchmarks.support.servers import NO_SPECULATION
from benchmarks.support.workloads import WORKLOADS, Workload, measure_throughput, run_clients
from tests.deploy.ray_cluster import create_ray_environment
from tests.support.server_process import start_server_process
from tests.support.tiny_models import save_tiny_model

FLAGS = (*NO_SPECULATION.split(), "--kv-cache-tokens", "65536")
RAY_FLAGS = ("--replicas", "1", "--replica-cpus", "1")


def measure_server(base_url: str, generate_prompt: PromptGenerator) -> dict[str, list[float]]:
    unstreamed = run_clients(base_url, Workload(1, 128, 1, 20).build_requests(generate_prompt), stream=False)
    streamed = run_clients(base_url, Workload(1, 128, 128, 5).build_requests(generate_prompt))
    rate = measure_throughput(base_url, WORKLOADS["batch"].build_requests(generate_prompt))
    return {
        "ms for a response of one token": [1000 * response.latency for response in unstreamed],
        "ms to a stream's first token": [1000 * response.time_to_first_token for response in streamed],
        "ms for each later token": [1000 * response.time_per_output_token for response in streamed],
        "tokens/s for 16 clients": [rate],
    }


def main(rounds: int = 5) -> None:
    with tempfile.TemporaryDirectory() as directory, create_ray_environment() as env:
        model = save_tiny_model("llama", directory, use_real_tokenizer=True)
        generate_prompt, env = create_random_prompts(model), env | {"OMP_NUM_THREADS": "1"}
        with (
            start_server_process(model, *FLAGS, env=env) as standalone,
            start_server_process(model, *FLAGS, *RAY_FLAGS, env=env) as on_ray,
        ):
            warm_up, *runs = [
                [measure_server(f"{server.url}/v1", generate_prompt) for server in (standalone, on_ray)]
                for _ in range(rounds + 1)
            ]
    print(f"{'Median (95th percentile)':36}{'without Ray':>22}{'with Ray':>22}{'difference':>12}")
    for name in warm_up[0]:
        samples = [sorted(value for run in runs for value in run[index][name]) for index in (0, 1)]
        medians = [statistics.median(values) for values in samples]
        cells = (
            f"{median:.2f} ({values[int(0.95 * len(values))]:.2f})"
            for median, values in zip(medians, samples, strict=True)
        )
        print(f"{name:36}{''.join(f'{cell:>22}' for cell in cells)}{medians[1] - medians[0]:+12.2f}")


if __name__ == "__main__":
    typer.run(main)
