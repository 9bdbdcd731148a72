"""The Responses API: its renderer and its store."""
