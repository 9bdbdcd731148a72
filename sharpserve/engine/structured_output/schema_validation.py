"""Compiles clients' schemas in a subprocess, before the server compiles them itself.

llguidance is native code that recurses over its input. A small schema, such as a long chain of `$ref`s, can
overflow its stack, which no `except` catches, or keep it busy for hours. This file is also that subprocess.
"""

import faulthandler
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_CONCURRENT_VALIDATORS = 4
_MAX_CPU_SECONDS = 10.0  # For one expansion.
_TIMEOUT_SECONDS = 30  # After this, a validator rejects every further expansion.
_MAX_MEMORY_BYTES = 2**29
_STACK_BYTES = 2**21  # Well under a server thread's, so that an expansion that passes here is safe there.
_NICENESS = 10  # The engine has priority.
_SAMPLED_BYTE_COUNT = 8  # Some lexer errors occur only after the first mask.
_TOO_COMPLEX = "it is too complex to compile"

_validator_slots = threading.BoundedSemaphore(MAX_CONCURRENT_VALIDATORS)


class GrammarValidator:
    """Sends expansions to the subprocess, one per line, and restarts it after a crash."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS

    @property
    def has_timed_out(self) -> bool:
        return time.monotonic() > self._deadline

    def find_error(self, expansion: str, max_cpu_seconds: float = _MAX_CPU_SECONDS) -> str | None:
        """Why a Lark expansion, such as `%json {...}`, can't be used. None if it can."""
        if self.has_timed_out:
            return _TOO_COMPLEX
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            process.stdin.write(f"{json.dumps([expansion, max_cpu_seconds])}\n".encode())
            process.stdin.flush()
            error: str | None = json.loads(process.stdout.readline())
        except (OSError, ValueError):  # The subprocess crashed, or exceeded a limit.
            self.stop_process()
            return _TOO_COMPLEX
        return error

    def stop_process(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()


@contextmanager
def open_validator() -> Iterator[GrammarValidator]:
    """Blocks while `MAX_CONCURRENT_VALIDATORS` are open."""
    with _validator_slots:
        validator = GrammarValidator()
        try:
            yield validator
        finally:
            validator.stop_process()


def build_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    # An optional property takes four Earley items, so the default of 2,000 per row fails at 500 properties.
    limits = LLParserLimits(max_items_in_row=50_000, step_max_items=2_000_000, verbose_errors=False)
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)


def _find_error(tokenizer: LLTokenizer, expansion: str) -> str | None:
    matcher = build_matcher(tokenizer, f"start: {expansion}")
    if matcher.is_error():
        return matcher.get_error().splitlines()[0]
    for _ in range(_SAMPLED_BYTE_COUNT):
        allowed_tokens = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_error():
            return "no answer fits it" if "NoExtension" in matcher.stop_reason() else _TOO_COMPLEX
        if matcher.is_accepting():
            break
        matcher.consume_token((allowed_tokens & -allowed_tokens).bit_length() - 1)  # The lowest id.
    return None


def _serve_requests() -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        expansion, max_cpu_seconds = json.loads(line)
        if os.name == "posix":
            signal.setitimer(signal.ITIMER_PROF, max_cpu_seconds)  # SIGPROF terminates the process.
        else:
            faulthandler.dump_traceback_later(max_cpu_seconds, exit=True)
        print(json.dumps(_find_error(tokenizer, expansion)), flush=True)


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    if os.name == "posix":
        os.nice(_NICENESS)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve_requests).start()
