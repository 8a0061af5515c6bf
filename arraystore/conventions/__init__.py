"""Rules that give certain attributes a meaning, in whatever format they are stored."""
