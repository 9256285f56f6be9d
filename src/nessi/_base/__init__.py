"""What every layer may use: JSON, limits, callbacks and the bridge to sync code."""
