"""The stored format of results, and migrations between its versions."""
