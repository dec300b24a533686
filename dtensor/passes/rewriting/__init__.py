"""Passes from a graph to a simpler graph. `simplify` runs them."""
