"""The rules, one to a file, and the matcher that they share."""
