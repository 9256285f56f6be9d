"""What all providers over HTTP share: the address, the connection, framing and retries."""
