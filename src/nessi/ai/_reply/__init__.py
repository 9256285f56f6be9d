"""From a vendor's deltas to events, and to a message with the calls that the model meant."""
