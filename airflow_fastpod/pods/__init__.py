"""Builds worker pods. The only I/O here is reading template files."""
