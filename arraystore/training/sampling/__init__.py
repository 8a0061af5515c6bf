"""Samplers: which rows make up each sample. They compose, and none of them does I/O."""
