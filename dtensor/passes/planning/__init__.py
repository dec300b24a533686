"""Passes that choose layouts. `propagate` runs them."""
