"""Claim a destination, check that the source has not changed, and publish the output."""
