"""Separate thread pools for slow work, so that a small request without a schema never queues behind it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


class ExecutorPools:
    def __init__(self) -> None:
        self._pools = {  # By `is_large` and `has_schema`.
            (False, False): None,  # The event loop's default.
            # These threads mostly wait for a validator. With many, a cached schema isn't blocked.
            (False, True): ThreadPoolExecutor(32, "schema"),
            # Tokenizing and rendering take many times their input in memory, so few run at once.
            (True, False): ThreadPoolExecutor(1, "large"),
            (True, True): ThreadPoolExecutor(2, "large-schema"),
        }

    async def run(self, task: Callable[[], Result], *, is_large: bool, has_schema: bool = False) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._pools[is_large, has_schema], task)
