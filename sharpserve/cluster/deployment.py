"""Connects to Ray and deploys the replicas. Ray schedules, restarts and scales them."""

import logging
import re
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from ray.util.placement_group import placement_group

from sharpserve.cluster.config import ClusterConfig
from sharpserve.cluster.replica import Replica
from sharpserve.cluster.resources import choose_resources
from sharpserve.cluster.router import PrefixAwareRouter
from sharpserve.decoding import Method
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.startup import Profile, find_stored_profile, load_profile
from sharpserve.errors import StartupError

logger = logging.getLogger(__name__)

_EXTRA_ONGOING_REQUESTS = 16  # Ray also counts `get_stats` calls, and requests that are being aborted.
_TARGET_BATCH_FRACTION = 0.75  # Of `max_num_seqs`. Above it, Ray adds a replica.
_OBJECT_STORE_BYTES = 2**28  # Ray's default is 30% of memory, and only long prompts use it.


@contextmanager
def deploy_replicas(
    config: EngineConfig, cluster: ClusterConfig, custom_methods: list[type[Method]]
) -> Iterator[DeploymentHandle[Any]]:
    """Yields a handle once all of `cluster.replicas` are up."""
    with ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)
        _connect_to_ray(cluster.ray_address)
        actor_options = _build_actor_options(config, cluster)
        deployment = _build_deployment(config, cluster, actor_options)
        name = f"sharpserve-{uuid.uuid4().hex[:8]}"  # Unique, since servers may share a cluster.
        try:
            profile = _select_profile(config, actor_options)
            lease = placement_group([{"node:__internal_head__": 0.001}])
            application = deployment.bind(config, profile, custom_methods, cluster.replica_limit, lease)
            cleanup.callback(serve.delete, name, _blocking=False)
            handle = _run_application(application, name)
        except (RayError, RuntimeError) as error:
            raise _build_startup_error(error) from error
        yield handle


def _connect_to_ray(address: str | None) -> None:
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        if not address:
            options |= {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
        elif address != "auto":  # Ray itself would retry for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        context: Any = ray.init(address or "local", **options)
    except (RayError, OSError, OverflowError, RuntimeError, ValueError) as error:
        advice = "Check --ray-address, and that this machine is one of its nodes." if address else ""
        raise StartupError(f"Ray can't be used: {_format_one_line(error)}. {advice}".strip()) from error
    logger.info("Ray is up. The replicas' logs are in %s/logs", context["session_dir"])
    serve.start(proxy_location="Disabled")  # This process serves HTTP itself.


def _build_deployment(config: EngineConfig, cluster: ClusterConfig, actor_options: dict[str, Any]) -> Any:
    max_num_seqs = config.get_max_num_seqs(use_gpu=actor_options["num_gpus"] > 0)
    router_options: dict[str, Any] = {
        "request_router_class": PrefixAwareRouter,
        "request_router_kwargs": {"capacity": max_num_seqs},
        "initial_backoff_s": 0.002,  # The polling interval while all replicas are at capacity.
        "max_backoff_s": 0.02,
    }
    autoscaling = {
        "min_replicas": cluster.replicas,
        "max_replicas": cluster.max_replicas,
        "target_ongoing_requests": _TARGET_BATCH_FRACTION * max_num_seqs,
        "upscale_delay_s": 10,
    }
    is_fixed_size = cluster.replica_limit == cluster.replicas
    scaling: Any = (
        {"num_replicas": cluster.replicas} if is_fixed_size else {"autoscaling_config": autoscaling}
    )
    return serve.deployment(Replica).options(
        ray_actor_options=actor_options,
        request_router_config=RequestRouterConfig(**router_options),
        max_ongoing_requests=max_num_seqs + _EXTRA_ONGOING_REQUESTS,
        max_constructor_retry_count=1,  # Only until the first replica is up. Then Ray retries indefinitely.
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=600,  # When scaling down, a replica first finishes its requests.
        logging_config={"enable_access_log": False},
        **scaling,
    )


def _run_application(application: Any, name: str) -> DeploymentHandle[Any]:
    try:
        return serve.run(application, name=name, route_prefix=None)
    except RuntimeError as error:  # Its message omits the cause.
        reasons = [status.message for status in serve.status().applications[name].deployments.values()]
        raise RuntimeError("\n".join(reasons)) from error


def _build_actor_options(config: EngineConfig, cluster: ClusterConfig) -> dict[str, Any]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    resources = choose_resources(cluster, config.device, nodes)
    cpus, gpus, capacity = resources.cpus, resources.gpus, resources.compute_capacity(nodes)
    summary = f"Ray has capacity for {capacity} replicas of {cpus:g} CPUs and {gpus} GPUs"
    if not cluster.ray_address and capacity < cluster.replica_limit:
        raise StartupError(f"{summary}. Lower --replicas, --max-replicas, --replica-cpus or --replica-gpus.")
    if resources.compute_capacity([ray.available_resources()]) < (cluster.replicas or 1):
        logger.warning("%s, and too few are available. The server waits for resources", summary)
    if not gpus and cluster.replica_limit > 2 * len(nodes) and config.kv_cache_tokens is None:
        logger.warning("Replicas on one machine each size a KV pool from its memory. Set --kv-cache-tokens")
    variables = {"OMP_NUM_THREADS": str(max(1, int(cpus))), "TOKENIZERS_PARALLELISM": "false"}
    return {"num_cpus": cpus, "num_gpus": gpus, "runtime_env": {"env_vars": variables}}


def _select_profile(config: EngineConfig, actor_options: dict[str, Any]) -> Profile:
    """The profile for all replicas. This machine's has priority, since `calibrate` saves it here."""
    # Only the replicas' machines need the weights. The task's process exits, which frees its GPU.
    task = ray.remote(max_calls=1, max_retries=0, **actor_options)(lambda: load_profile(config))
    remote_profile: Profile = ray.get(task.remote())
    return find_stored_profile(config, remote_profile.fingerprint) or remote_profile


def _build_startup_error(error: Exception) -> StartupError:
    """Ray returns a replica's exception as the text of a traceback."""
    if match := re.search(r"StartupError: (.*)", str(error)):
        return StartupError(match[1])
    cause = _format_one_line(error.cause if isinstance(error, RayTaskError) else error)
    return StartupError(f"A replica can't start: {cause[-300:]}. See Ray's logs for details.")


def _format_one_line(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".")
