"""`verify`: scan one source for damage, or compare two through readers that are not ours."""
