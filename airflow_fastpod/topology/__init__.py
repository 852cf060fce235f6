"""Judges nodes as scheduler-plugins' NodeResourceTopologyMatch does. Pure."""
