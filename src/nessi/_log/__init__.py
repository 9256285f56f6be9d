"""The log is the state: the store that holds it, the fold that reads it, and the journal that writes it."""
