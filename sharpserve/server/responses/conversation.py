"""The input of a Responses request, with its references to stored responses resolved."""

from pydantic import TypeAdapter

from sharpserve.errors import InvalidRequestError
from sharpserve.server import limits
from sharpserve.server.inputs.processor import InputProcessor, ProcessedRequest, rename_error_params
from sharpserve.server.responses.store import NOT_STORED_REASON, ResponseStore, StoredResponse
from sharpserve.server.schemas.responses import InputItem, ItemReference, MessageItem, ResponsesRequest
from sharpserve.server.serialization import Json, to_json

_ITEM_ADAPTER: TypeAdapter[InputItem] = TypeAdapter(InputItem)


class Conversation:
    def __init__(self, body: ResponsesRequest, store: ResponseStore, max_bytes: int) -> None:
        """`max_bytes` limits reads from `store`, as a small body could reference a long item many times."""
        self._body = body
        self._store = store
        self._remaining_bytes = max_bytes
        self._items: list[InputItem] = []

    def process_input(self, processor: InputProcessor) -> ProcessedRequest:
        """Processes the equivalent chat request."""
        body = self._body
        if body.previous_response_id is not None:
            self._items += self._load_previous_items(body.previous_response_id)
        new_items = (
            [MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
        )
        for index, item in enumerate(new_items):
            self._items.append(self._load_item(item.id, index) if isinstance(item, ItemReference) else item)
        if not 0 < len(self._items) <= limits.MAX_MESSAGES:
            raise InvalidRequestError(f"A conversation must have 1 to {limits.MAX_MESSAGES} items.", "input")
        with rename_error_params(messages="input", response_format="text.format"):
            return processor.process_chat(body.to_chat_request(self._items))

    def store_response(self, response: Json) -> None:
        if self._body.store:
            self._store.put(StoredResponse(response, [item.model_dump() for item in self._items]))

    def _load_previous_items(self, response_id: str) -> list[InputItem]:
        previous = self._store.get(response_id)
        if previous is None:
            message = f"The previous response wasn't found. {NOT_STORED_REASON}"
            raise InvalidRequestError(message, "previous_response_id", "previous_response_not_found")
        items = previous.input_items + previous.response["output"]
        # The context length doesn't bound reasoning that a template omits.
        self._reserve_bytes(to_json(items), "previous_response_id")
        return list(map(_ITEM_ADAPTER.validate_python, items))

    def _load_item(self, item_id: str, index: int) -> InputItem:
        item_json = self._store.get_item(item_id)
        if item_json is None:
            message = f"The item that input[{index}] refers to wasn't found. {NOT_STORED_REASON}"
            raise InvalidRequestError(message, f"input[{index}].id", "item_not_found")
        self._reserve_bytes(item_json, "input")
        return _ITEM_ADAPTER.validate_json(item_json)

    def _reserve_bytes(self, content: str, param: str) -> None:
        self._remaining_bytes -= len(content)
        if self._remaining_bytes < 0:
            raise InvalidRequestError(f"The items that {param} refers to exceed the body size limit.", param)
