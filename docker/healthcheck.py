"""The image's health check: exits with 0 if the server accepts requests. The image has no curl."""

import http.client
import os
import sys

port = os.environ["SHARPSERVE_PORT"]  # A URL, if Kubernetes or a Docker link has overwritten it.
connection = http.client.HTTPConnection("127.0.0.1", 8000 if "://" in port else int(port), timeout=4)
try:
    connection.request("GET", "/health")
    status = connection.getresponse().status
except OSError as error:
    sys.exit(f"The server does not respond: {error}")
sys.exit(0 if status == 200 else f"/health returned status {status}.")
