"""Nodes that are made of other nodes or of memory: views, joins and in-memory arrays."""
