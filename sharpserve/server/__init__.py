"""The API server: converts OpenAI requests to engine requests, and engine outputs to responses."""
