"""Declaring a tool, and running one call of it. Knows nothing of the loop."""
