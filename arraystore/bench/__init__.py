"""Measuring formats on a sample of the user's own data, for `arraystore bench`."""
