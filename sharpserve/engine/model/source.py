"""Fetches the files of a model directory or Hub repository."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from transformers.utils import CONFIG_NAME
from transformers.utils.hub import cached_file, has_file

from sharpserve.engine.flag_values import read_json_object
from sharpserve.engine.model.progress import DownloadProgress
from sharpserve.errors import StartupError

logger = logging.getLogger(__name__)

ADAPTER_CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILE, _WEIGHT_INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelSource:
    name: str
    revision: str | None
    cache_directory: str | None

    @property
    def hub_options(self) -> dict[str, Any]:
        cache_directory = self.cache_directory and str(Path(self.cache_directory).expanduser())
        return {"revision": self.revision, "cache_dir": cache_directory}

    def find_reachable_source(self) -> "ModelSource":
        """This source, or its directory in the cache if one request to the Hub gets no response or a 5xx.

        The Hub client would then retry each file that isn't in the cache for up to six minutes, including
        the optional files that the repository doesn't have. If the Hub's commit is the cached one, the source
        is pinned to it, so that its cached files need no further requests.
        """
        if Path(self.name).is_dir():
            return self
        try:
            metadata = get_hf_file_metadata(hf_hub_url(self.name, CONFIG_NAME, revision=self.revision))
        except Exception as error:  # The HTTP library's errors have no built-in base class.
            if _is_client_error(error):
                return self  # Fetching a file reports it, with advice.
            logger.debug("The request to the Hub for %s failed:", self.name, exc_info=True)
            if not (snapshot := self._find_cached_snapshot()):
                raise StartupError(f"{self.name} isn't in the cache, and the Hub is unreachable.") from None
            logger.info("Using the cached copy of %s, since the Hub is unreachable.", self.name)
            return replace(self, name=str(snapshot))
        # A new commit stays unpinned, since only a download by branch name updates the cache's ref.
        if (snapshot := self._find_cached_snapshot()) and snapshot.name == metadata.commit_hash:
            return replace(self, revision=snapshot.name)
        return self

    def _find_cached_snapshot(self) -> Path | None:
        """The revision's directory in the cache, whose name is its commit hash."""
        for file_name in (CONFIG_NAME, ADAPTER_CONFIG_FILE):
            if isinstance(path := try_to_load_from_cache(self.name, file_name, **self.hub_options), str):
                return Path(path).parent
        return None

    def fetch_file(self, name: str) -> Path:
        return Path(str(cached_file(self.name, name, tqdm_class=DownloadProgress, **self.hub_options)))

    def fetch_optional_file(self, name: str) -> Path | None:
        path = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False, **self.hub_options)
        return Path(path) if path else None

    def fetch_optional_json(self, name: str) -> dict[str, Any] | None:
        path = self.fetch_optional_file(name)
        return read_json_object(path) if path else None

    def has_weights(self) -> bool:
        return any(
            has_file(self.name, name, **self.hub_options) for name in (_WEIGHT_FILE, _WEIGHT_INDEX_FILE)
        )

    def fetch_weight_files(self) -> list[Path]:
        index = self.fetch_optional_json(_WEIGHT_INDEX_FILE)
        names = sorted(set(index["weight_map"].values())) if index else [_WEIGHT_FILE]
        return [self.fetch_file(name) for name in names]

    @contextmanager
    def hide_adapter(self) -> Iterator[str]:
        """The name for `from_pretrained`, which would apply an adapter that is stored beside the weights."""
        if not (adapter_path := self.fetch_optional_file(ADAPTER_CONFIG_FILE)):
            yield self.name
            return
        with TemporaryDirectory() as directory:
            for path in set(adapter_path.parent.iterdir()) - {adapter_path}:
                Path(directory, path.name).symlink_to(path.absolute())
            yield directory


def _is_client_error(error: Exception) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code < 500
    return isinstance(error, HFValidationError)
