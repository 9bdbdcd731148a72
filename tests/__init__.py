"""sharpserve's tests."""
