"""Model profiles: measured tensors and tuned settings."""
