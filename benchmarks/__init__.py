"""The speed targets. Run them with `make bench`."""
