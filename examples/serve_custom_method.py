"""The `sharpserve` command, with a custom method.

    python examples/serve_custom_method.py serve HuggingFaceTB/SmolLM2-135M-Instruct

The method is defined in another module because an engine in a child process or on Ray must import it.
"""

import custom_method  # noqa: F401 (The import registers the method.)

from sharpserve.cli import app

if __name__ == "__main__":
    app()
