"""From stored messages to a request that the vendor takes."""
