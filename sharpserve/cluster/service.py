"""The `EngineClient` of the API's process, which forwards each request to a replica."""

import asyncio
import logging
import os
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import fields
from typing import Any

from sharpserve.cluster.config import ClusterConfig
from sharpserve.cluster.isolation import isolate_local_ray
from sharpserve.cluster.policy import RoutedRequest
from sharpserve.decoding.registry import get_custom_methods
from sharpserve.engine.client.base import EngineState, EngineSupervisor
from sharpserve.engine.client.serialization import OutputDeserializer, serialize_request
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.outputs import Finished, OutputCallback, RequestStats, SchedulerStats
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.served_model import ServedModel

logger = logging.getLogger(__name__)

REPLICA_FAILED_MESSAGE = "The replica that had this request has failed. Send it again."

_STATS_INTERVAL_SECONDS = 0.5
_STATS_TIMEOUT_SECONDS = 5


class ClusterService:
    """Its thread runs an event loop, with a task for each request. It is `loading` while no replica is up."""

    def __init__(self, config: EngineConfig, cluster: ClusterConfig) -> None:
        self.live_replica_count = 0
        self._config, self._cluster = config, cluster
        self._supervisor = EngineSupervisor(self._serve_requests)
        self._loop = asyncio.new_event_loop()
        self._tasks: dict[EngineRequest, asyncio.Task[Finished]] = {}

    @property
    def state(self) -> EngineState:
        return self._supervisor.state

    def start(self) -> None:
        self._supervisor.thread.start()

    def wait_until_ready(self) -> None:
        self._supervisor.wait_until_ready()

    def stop(self) -> None:
        self._supervisor.stop(interrupt=lambda: None)  # `_poll_replicas` checks the state.

    def add_request(self, request: EngineRequest, on_output: OutputCallback) -> None:
        self._supervisor.add_request(request, on_output, self._send_request)

    def abort_request(self, request: EngineRequest) -> None:
        self._loop.call_soon_threadsafe(lambda: request in self._tasks and self._tasks[request].cancel())

    def get_stats(self) -> SchedulerStats:
        return self._supervisor.get_stats()

    def _serve_requests(self, cleanup: ExitStack) -> None:
        custom_methods = get_custom_methods()
        os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # It would report SIGTERM as a crash.
        if not self._cluster.ray_address:
            isolate_local_ray()
        from sharpserve.cluster.deployment import deploy_replicas  # Only now may Ray be imported.

        self._handle: Any = cleanup.enter_context(
            deploy_replicas(self._config, self._cluster, custom_methods)
        )
        self._generate_handle: Any = self._handle.options(method_name="generate_outputs", stream=True)
        self._record_stats(self._handle.broadcast("get_stats").results())
        # Keep the reference: Ray aborts the process if a large result is dropped before its router sees it.
        self._model_responses = self._handle.broadcast("get_model")
        self.model: ServedModel = min(self._model_responses.results(), key=lambda model: model.max_model_len)
        self._supervisor.complete_startup()
        self._loop.run_until_complete(self._poll_replicas())

    async def _poll_replicas(self) -> None:
        from ray.serve.exceptions import DeploymentUnavailableError

        while self.state != "stopped":
            await asyncio.sleep(_STATS_INTERVAL_SECONDS)
            with suppress(TimeoutError):  # A replica hangs, and Ray will soon replace it.
                results = []
                with suppress(DeploymentUnavailableError):
                    results = await self._handle.broadcast("get_stats").results_async(
                        timeout_s=_STATS_TIMEOUT_SECONDS, return_exceptions=True
                    )
                self._record_stats(results)
                self._supervisor.set_state("ready" if self.live_replica_count else "loading")
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _record_stats(self, results: list[Any]) -> None:
        stats = [result for result in results if isinstance(result, SchedulerStats)]
        if len(stats) != self.live_replica_count:
            level = logging.WARNING if len(stats) < (self._cluster.replicas or 1) else logging.INFO
            logger.log(level, "Replicas up: %d", len(stats))
        self.live_replica_count, self._supervisor.engine_stats = len(stats), _sum_stats(stats)

    def _send_request(self, request: EngineRequest, on_output: OutputCallback) -> None:
        routed = RoutedRequest(serialize_request(request), request.prompt, request.cache_salt, request.n)

        def start_task() -> None:
            self._tasks[request] = self._loop.create_task(self._stream_outputs(routed, on_output))
            self._tasks[request].add_done_callback(finish_task)

        def finish_task(task: asyncio.Task[Finished]) -> None:
            routed.unfinished_choice_count = 0
            del self._tasks[request]
            if task.cancelled():
                on_output(Finished("cancelled", RequestStats()))
            elif error := task.exception():
                logger.error("A replica failed a request: %s", type(error).__name__)
                on_output(Finished("error", RequestStats(), REPLICA_FAILED_MESSAGE))
            else:
                on_output(task.result())

        self._loop.call_soon_threadsafe(start_task)

    async def _stream_outputs(self, routed: RoutedRequest, on_output: OutputCallback) -> Finished:
        """Returns the request's last output, and passes the others to `on_output`."""
        stream, deserializer = self._generate_handle.remote(routed), OutputDeserializer()
        try:
            while True:
                for output in deserializer.deserialize_outputs(await anext(stream)):
                    if isinstance(output, Finished):
                        if output.is_last:
                            return output
                        routed.unfinished_choice_count -= 1
                    on_output(output)
        except asyncio.CancelledError:
            stream.cancel()
            raise


def _sum_stats(replica_stats: list[SchedulerStats]) -> SchedulerStats:
    totals: dict[str, Any] = {}
    for field in fields(SchedulerStats):
        values = [getattr(stats, field.name) for stats in replica_stats]
        is_by_method = field.name in ("running", "waiting")
        totals[field.name] = sum(map(Counter, values), Counter()) if is_by_method else sum(values)
    return SchedulerStats(**totals)
