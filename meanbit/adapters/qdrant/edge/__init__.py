"""Edge shards: Qdrant's engine without a server."""
