"""One adapter for each wire protocol, as plain synchronous code."""
