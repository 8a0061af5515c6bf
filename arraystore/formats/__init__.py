"""What each format says about its arrays: metadata, and where the bytes lie."""
