"""The back end for local files, which has every capability: mapping, locks, links and renames."""
