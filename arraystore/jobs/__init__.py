"""Whole-dataset jobs. Each is planned as pure data, run as repeatable tasks, then published."""
