"""The ASGI layer: middleware, the router, and JSON and streaming responses."""
