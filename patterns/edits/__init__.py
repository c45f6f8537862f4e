"""The changes that repairs are made of."""
