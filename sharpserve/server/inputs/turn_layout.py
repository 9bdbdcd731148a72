"""Rearranges a conversation's turns until the chat template renders the text of every one."""

import itertools
import re
from collections import deque
from collections.abc import Callable

from sharpserve.server.serialization import Json

# Only digits, which no template's filters change.
_SENTINEL_FORMAT = "7351902{:0>6}2864107"
_SENTINEL_PATTERN = re.compile(_SENTINEL_FORMAT.format(r"(\d{6})"))


def fit_turns(turns: list[Json], render: Callable[[list[Json]], str]) -> list[Json]:
    """The least rearranged `turns` that `render` renders in full. Otherwise raises the first error."""
    errors = []
    for rearrange in (list, _merge_system_turns, _separate_text_from_calls, _merge_runs, _demote_system_turn):
        turns = rearrange(turns)
        try:
            _check_all_rendered(turns, render)
        except Exception as error:  # A template is a program, and can raise anything.
            errors.append(error)
        else:
            return turns
    raise errors[0]


def merge_turns(turns: list[Json]) -> Json:
    """The last turn, with the text of all."""
    return turns[-1] | {"content": "\n\n".join(filter(None, (turn["content"] for turn in turns)))}


def sort_results(turns: list[Json]) -> list[Json]:
    """Puts results in the order of their calls, since many templates render no ids."""
    sorted_turns: list[Json] = []
    for is_result, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        calls = sorted_turns[-1].get("tool_calls", []) if is_result and sorted_turns else []
        indices = {call["id"]: index for index, call in enumerate(calls)}
        sorted_turns += sorted(run, key=lambda turn: indices.get(turn.get("tool_call_id"), len(indices)))
    return sorted_turns


def split_parallel_calls(turns: list[Json]) -> list[Json]:
    """Gives each call a turn of its own, followed by its result."""
    split_turns: list[Json] = []
    pending_turns: deque[Json] = deque()  # One for each call that is not yet in `split_turns`.
    for turn in turns:
        if turn["role"] != "tool":
            split_turns += pending_turns
            pending_turns.clear()
        elif pending_turns and split_turns[-1]["role"] == "tool":
            split_turns.append(pending_turns.popleft())
        calls = turn.get("tool_calls", [])
        split_turns.append(turn | {"tool_calls": calls[:1]} if calls else turn)
        pending_turns += ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:])
    return [*split_turns, *pending_turns]


def _check_all_rendered(turns: list[Json], render: Callable[[list[Json]], str]) -> None:
    """Renders sentinels, since a template can transform the real text, and one text can contain another."""
    sentinel_turns = [
        turn | {"content": turn["content"] and _SENTINEL_FORMAT.format(index)}
        for index, turn in enumerate(turns)
    ]
    rendered_indices = set(map(int, _SENTINEL_PATTERN.findall(render(sentinel_turns))))
    for index, turn in enumerate(turns):
        if turn["content"] and index not in rendered_indices:
            raise ValueError(f"it omits the text of a message whose role is {turn['role']}.")


def _merge_system_turns(turns: list[Json]) -> list[Json]:
    system_turns = [turn for turn in turns if turn["role"] == "system"]
    other_turns = [turn for turn in turns if turn["role"] != "system"]
    return [merge_turns(system_turns), *other_turns] if system_turns else turns


def _separate_text_from_calls(turns: list[Json]) -> list[Json]:
    """Llama 3's template renders only the call of a turn that has both."""
    separated: list[Json] = []
    for turn in turns:
        if turn["content"] and "tool_calls" in turn:
            separated += [{"role": turn["role"], "content": turn["content"]}, turn | {"content": ""}]
        else:
            separated.append(turn)
    return separated


def _merge_runs(turns: list[Json]) -> list[Json]:
    """Merge consecutive turns of one role. Calls and their results stay separate."""
    merged: list[Json] = []
    for (role, has_calls), run in itertools.groupby(turns, lambda turn: (turn["role"], "tool_calls" in turn)):
        run_turns = list(run)
        merged += run_turns if has_calls or role == "tool" else [merge_turns(run_turns)]
    return merged


def _demote_system_turn(turns: list[Json]) -> list[Json]:
    return _merge_runs([turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns])
