"""Decodes several candidates for one choice, and emits only the selected tokens."""
