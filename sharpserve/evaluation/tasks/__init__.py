"""Data sets, their questions and their prompts."""
