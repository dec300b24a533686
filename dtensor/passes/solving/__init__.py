"""Minimises a sum of tables over discrete variables. Knows no graph and no layout."""
