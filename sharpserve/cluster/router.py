"""Replaces Ray Serve's routing with `PrefixAwarePolicy`. It runs in the API's process."""

import random
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from sharpserve.cluster.policy import PrefixAwarePolicy


class PrefixAwareRouter(RequestRouter):
    def initialize_state(self, **settings: Any) -> None:
        self._policy = PrefixAwarePolicy(settings["capacity"])

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None
        pending_request.routing_context.should_backoff = True  # Otherwise Ray retries without a delay.
        [request] = pending_request.args
        # Break ties randomly, so that sequential requests fill every replica's cache.
        shuffled = random.sample(candidate_replicas, len(candidate_replicas))
        replicas = {replica.replica_id: replica for replica in shuffled}
        if ranked_ids := self._policy.rank_replicas(request, replicas):
            self._policy.assign_request(request, ranked_ids[0])
        return [[replicas[replica_id]] for replica_id in ranked_ids]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        """Ray skips a replica that does not respond, so `replica_id` may not be the first in the ranking."""
        self._policy.assign_request(pending_request.args[0], replica_id)
