"""From a plan to one device's program, and what that costs."""
