"""What every route shares: connections, keys and limits, messages, refusals and OpenAPI."""
