"""A mock Hub that is unavailable, and repositories in the Hub client's cache."""

import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer
from unittest.mock import patch

from huggingface_hub import constants as hub_constants

CACHED_COMMIT = "0" * 40


@contextmanager
def serve_mock_hub(status=None, commit=CACHED_COMMIT):
    """Yields the requested paths. Without `status`, it closes each connection without a response."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            paths.append(self.path)
            if status:
                self.send_response(status)
                self.send_header("X-Repo-Commit", commit)
                self.end_headers()

    with TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_address[1]}"
        try:
            with patch.multiple(
                hub_constants,
                ENDPOINT=endpoint,
                HUGGINGFACE_CO_URL_TEMPLATE=endpoint + "/{repo_id}/{revision}/{filename}",
                HF_HUB_OFFLINE=False,
            ):
                yield paths
        finally:
            server.shutdown()


def add_cached_repository(cache_directory, name, source_directory, revision="main"):
    repository = cache_directory / f"models--{name.replace('/', '--')}"
    shutil.copytree(source_directory, repository / "snapshots" / CACHED_COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / revision).write_text(CACHED_COMMIT)
