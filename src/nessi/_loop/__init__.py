"""The running loop. `turns.py` is its heart, and docs/architecture.md follows one turn through it."""
