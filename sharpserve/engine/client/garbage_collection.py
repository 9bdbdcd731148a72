"""Keeps Python's garbage collector from traversing the objects of torch and transformers over and over."""

import gc


def raise_collection_threshold() -> None:
    """Call it before the slow imports. By default they start full collections, which take seconds in all.

    A step of 256 requests also holds thousands of tuples, which would start several collections each time.
    """
    gc.set_threshold(50_000)


def freeze_heap() -> None:
    """Call it once the model is loaded, so that no later collection stalls the streams."""
    raise_collection_threshold()
    gc.collect()
    gc.freeze()
