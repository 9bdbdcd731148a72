"""Grammars that constrain generation, and the validation of clients' schemas."""
