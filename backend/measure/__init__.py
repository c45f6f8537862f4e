"""`scan` and `verify`: they run a user's model, measure it, and put its state back."""
