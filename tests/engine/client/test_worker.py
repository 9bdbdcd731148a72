"""The channel, the worker and the threaded client, with a fake engine whose steps are deterministic."""

import gc
import queue
import socket
import threading
import weakref
from contextlib import closing
from types import SimpleNamespace

import pytest

from sharpserve.engine.client import base, worker
from sharpserve.engine.client.channel import Channel
from sharpserve.engine.client.serialization import AbortCommand, AddCommand, decode_output, serialize_request
from sharpserve.engine.client.threaded import ThreadedEngineClient
from sharpserve.engine.outputs import Finished, RequestStats, SchedulerStats, Token
from sharpserve.engine.request import EngineRequest, SamplingParams


class FakeEngine:
    """Steps once it has `batch_size` requests with `max_tokens=1`. Other requests wait until aborted."""

    model = None

    def __init__(self, batch_size=1):
        self.callbacks, self._batch_size = {}, batch_size

    def add_request(self, request, on_output, arrival_time):
        self.callbacks[request] = on_output

    def abort_request(self, request):
        self.callbacks.pop(request)(Finished("cancelled", RequestStats()))

    def run_steps(self, on_scheduled):
        requests = [request for request in self.callbacks if request.sampling.max_tokens]
        if len(requests) < self._batch_size:
            return
        for request in requests:
            on_output = self.callbacks.pop(request)
            for index in range(request.n):
                is_last = index == request.n - 1
                on_output(Token(1, "a", None, False, 0.0, choice_index=index))
                on_output(Finished("length", RequestStats(), choice_index=index, is_last=is_last))
        yield

    def run_idle_task(self):
        return False

    def get_stats(self):
        return SchedulerStats({}, {}, 0, 0, 0, 0, 0)


def build_request(max_tokens=1, n=1):
    method = SimpleNamespace(method="plain")
    return EngineRequest(prompt=[1], method=method, sampling=SamplingParams(max_tokens=max_tokens), n=n)


@pytest.fixture
def channels():
    first_socket, second_socket = socket.socketpair()
    with closing(Channel(first_socket)) as first, closing(Channel(second_socket)) as second:
        yield first, second
        first_socket.shutdown(socket.SHUT_RDWR)


def start_worker(channels, batch_size=1):
    """Returns the parent's end of the channel."""
    threading.Thread(target=worker.Worker(FakeEngine(batch_size), channels[1]).run, daemon=True).start()
    return channels[0]


def receive_outputs(channel):
    """The (request id, output) pairs of the next message that has any."""
    while not (encoded_outputs := channel.receive()[0]):
        pass
    return [(request_id, decode_output(output)) for request_id, output in encoded_outputs]


def receive_finish_reason(channel):
    request_id, finished = receive_outputs(channel)[-1]
    return request_id, finished.reason


def test_send_never_blocks_and_preserves_order(channels):
    sender, receiver = channels
    messages = [(index, bytes(100_000)) for index in range(50)]  # Far more than the socket's buffer.
    for _ in range(2):
        for message in messages:
            sender.send(message)
        assert [receiver.receive() for _ in messages] == messages


def test_a_step_sends_one_message_for_all_requests(channels):
    channel = start_worker(channels, batch_size=3)
    for request_id in range(3):
        channel.send(AddCommand(request_id, False, serialize_request(build_request(n=2)), 0.0))
    actual = [(request_id, output.choice_index) for request_id, output in receive_outputs(channel)]
    assert actual == [(request_id, index) for request_id in range(3) for index in (0, 0, 1, 1)]


def test_grammar_compilation_delays_no_other_request_and_can_be_aborted(channels, monkeypatch):
    may_compile, deserialize_request = threading.Event(), worker.deserialize_request

    def deserialize_slowly(payload, model):
        if payload == b"slow":
            assert may_compile.wait(60)
            return build_request(max_tokens=None)
        return deserialize_request(payload, model)

    monkeypatch.setattr(worker, "deserialize_request", deserialize_slowly)
    channel = start_worker(channels)
    channel.send(AddCommand(0, True, b"slow", 0.0))
    channel.send(AbortCommand(0, True))
    channel.send(AddCommand(1, False, serialize_request(build_request()), 0.0))
    assert receive_finish_reason(channel) == (1, "length")
    may_compile.set()
    assert receive_finish_reason(channel) == (0, "cancelled")


def test_an_invalid_payload_fails_its_request(channels):
    channel = start_worker(channels)
    channel.send(AddCommand(7, False, b"not a pickle", 0.0))
    [(request_id, finished)] = receive_outputs(channel)
    assert (request_id, finished.reason) == (7, "error")


def test_stats_count_unfinished_choices():
    supervisor, callbacks, outputs = base.EngineSupervisor(None), [], []
    supervisor.add_request(build_request(n=4), outputs.append, lambda _, callback: callbacks.append(callback))
    supervisor.engine_stats = SchedulerStats({"plain": 2}, {}, 0, 0, 0, 0, 0)

    def get_counts():
        return supervisor.get_stats().running, supervisor.get_stats().waiting

    assert get_counts() == ({"plain": 2}, {"plain": 2})
    callbacks[0](Finished("stop", RequestStats(), is_last=False))
    assert get_counts() == ({"plain": 2}, {"plain": 1})
    for _ in range(2):  # The duplicate is dropped.
        callbacks[0](Finished("error", RequestStats()))
    assert get_counts() == ({}, {})
    assert [output.reason for output in outputs] == ["stop", "error"]


@pytest.mark.slow
def test_stop_fails_unfinished_and_new_requests_and_releases_the_engine():
    engines, outputs = [FakeEngine()], queue.SimpleQueue()
    engines[0].reference_cycle, engine_reference = engines[0], weakref.ref(engines[0])
    client = ThreadedEngineClient(engines.pop)
    client.start()
    client.wait_until_ready()
    client.add_request(build_request(max_tokens=None, n=3), outputs.put)
    client.stop()
    client.add_request(build_request(), outputs.put)
    assert [outputs.get_nowait().error for _ in range(outputs.qsize())] == [
        "The server is shutting down."
    ] * 2
    gc.collect()
    assert engine_reference() is None
