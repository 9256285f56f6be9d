"""Typed answers: what the model is told, how its value is found and validated, and how it streams."""
