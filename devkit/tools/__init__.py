"""Tools around a user's kernel."""
