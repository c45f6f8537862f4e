"""The matcher and the editing tools that the rules share."""
