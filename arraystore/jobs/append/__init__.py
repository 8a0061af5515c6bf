"""Add the new files of a collection to the store that was joined from the earlier ones."""
