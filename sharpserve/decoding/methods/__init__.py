"""One module for each decoding method."""
