"""Scores and citations for the spans of an answer, against its sources."""
