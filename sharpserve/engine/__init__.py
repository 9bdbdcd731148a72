"""Turns token prompts into streams of events: scheduling, the forward pass and sampling."""
