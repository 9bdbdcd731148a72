"""Thread-safe handles to an engine that runs on a thread or in a child process."""
