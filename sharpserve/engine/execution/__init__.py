"""Queues a scheduled step on the device, and reads back its results."""
