"""Edge shards: Qdrant's engine without a server."""

from meanbit.core.errors import require

require("qdrant_edge", extra="qdrant")
