"""The Ray Serve deployment: one engine, and the remote methods that the API's process calls."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from ray import serve
from ray.util.placement_group import PlacementGroup, placement_group_table

from sharpserve.cluster.isolation import isolate_replica
from sharpserve.decoding import Method
from sharpserve.decoding.registry import register_method
from sharpserve.engine.client.output_queue import OutputQueue
from sharpserve.engine.client.serialization import deserialize_request, serialize_outputs
from sharpserve.engine.client.threaded import ThreadedEngineClient
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.failures import REQUEST_FAILED_MESSAGE, log_failure
from sharpserve.engine.logging_setup import configure_logging
from sharpserve.engine.outputs import Event, Finished, RequestStats, SchedulerStats
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.startup import Profile, build_engine

# From all replicas together. A message costs far more than a token in it, so busy replicas batch tokens.
_MAX_MESSAGES_PER_SECOND = 1000


class Replica:
    def __init__(
        self,
        config: EngineConfig,
        profile: Profile,
        custom_methods: list[type[Method]],
        replica_limit: int,
        lease: PlacementGroup,
    ) -> None:
        """Ray removes `lease` when the API's process exits, for any reason."""
        configure_logging(logging.INFO)
        isolate_replica()
        for method_class in custom_methods:
            register_method(method_class)
        self._replica_limit, self._lease, self._request_count = replica_limit, lease, 0
        self._client = ThreadedEngineClient(partial(build_engine, config, profile))
        self._client.start()
        self._client.wait_until_ready()

    @cached_property
    def _output_queue(self) -> OutputQueue:
        return OutputQueue()

    async def get_model(self) -> ServedModel:
        return replace(self._client.model)  # Without its cached properties, some of which can't be pickled.

    async def get_stats(self) -> SchedulerStats:
        return self._client.get_stats()

    async def generate_outputs(self, payload: bytes) -> AsyncIterator[bytes]:
        """Yields a request's outputs in batches. If the API cancels the call, Ray raises that here."""
        try:
            request = await asyncio.to_thread(deserialize_request, payload, self._client.model)
        except Exception as error:  # Ray would log its message, which may quote a schema.
            log_failure(error)
            yield serialize_outputs([Finished("error", RequestStats(), REQUEST_FAILED_MESSAGE)])
            return
        pending_outputs: list[Event] = []
        has_outputs, is_finished = asyncio.Event(), asyncio.Event()

        def record_output(output: Event) -> None:
            pending_outputs.append(output)
            has_outputs.set()
            if isinstance(output, Finished) and output.is_last:
                is_finished.set()

        self._client.add_request(request, partial(self._output_queue.put, record_output))
        self._request_count += 1
        try:
            while pending_outputs or not is_finished.is_set():
                await has_outputs.wait()
                has_outputs.clear()
                outputs, pending_outputs = pending_outputs, []
                yield serialize_outputs(outputs)
                with suppress(TimeoutError):
                    delay = self._request_count * self._replica_limit / _MAX_MESSAGES_PER_SECOND
                    async with asyncio.timeout(delay):
                        await is_finished.wait()
        finally:
            self._request_count -= 1
            if not is_finished.is_set():
                self._client.abort_request(request)

    async def check_health(self) -> None:
        """Ray calls this every few seconds, and replaces the replica if it raises."""
        if self._client.state != "ready":
            raise RuntimeError("The engine has failed.")
        await asyncio.to_thread(self._delete_if_orphaned)

    def _delete_if_orphaned(self) -> None:
        """Serve's applications outlive their owners, and would hold their GPUs indefinitely."""
        if placement_group_table(self._lease).get("state", "REMOVED") == "REMOVED":
            serve.delete(serve.get_replica_context().app_name, _blocking=False)
