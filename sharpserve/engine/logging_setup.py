"""The logging configuration of the server and of every engine process."""

import logging


def configure_logging(level: str | int) -> None:
    # Libraries stay at warnings: what they log below that may quote a request.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("sharpserve").setLevel(level)
