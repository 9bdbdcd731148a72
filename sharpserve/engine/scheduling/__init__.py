"""Decides what each forward pass computes, and owns the requests' tokens and pages."""
