"""From what a user passes to a tree of nodes: patterns, filters, joins and streams."""
