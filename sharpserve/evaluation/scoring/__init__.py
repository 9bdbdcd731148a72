"""Metrics, and the statistics that compare methods."""
