"""From engine events to a response body."""
