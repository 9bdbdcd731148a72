"""Reports as JSON, terminal tables and HTML."""
