"""Measures and tunes the methods: `sharpserve eval` and `sharpserve calibrate`. Needs the `eval` extra."""
