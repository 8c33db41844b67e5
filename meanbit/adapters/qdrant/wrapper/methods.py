"""What the wrapper does with each public member of `QdrantClient`."""

from meanbit.adapters.qdrant.wrapper import admin, reads, writes

INTERCEPTED: dict[str, admin.Method] = {
    "upsert": writes.upsert,
    "update_vectors": writes.update_vectors,
    "delete_vectors": writes.delete_vectors,
    "batch_update_points": writes.batch_update_points,
    "upload_points": writes.upload_points,
    "upload_collection": writes.upload_collection,
    "delete": admin.past_merges("delete"),
    "set_payload": admin.past_merges("set_payload"),
    "overwrite_payload": admin.past_merges("overwrite_payload"),
    "delete_payload": admin.past_merges("delete_payload"),
    "clear_payload": admin.past_merges("clear_payload"),
    "query_points": reads.query_points,
    "query_points_groups": reads.query_points_groups,
    "query_batch_points": reads.query_batch_points,
    "retrieve": reads.retrieve,
    "scroll": reads.scroll,
    "search_matrix_pairs": reads.search_matrix("search_matrix_pairs"),
    "search_matrix_offsets": reads.search_matrix("search_matrix_offsets"),
    "create_collection": admin.create_collection,
    "recreate_collection": admin.recreate_collection,
    "delete_collection": admin.delete_collection,
    "get_collection": admin.get_collection,
    "get_collections": admin.get_collections,
    "update_collection": admin.update_collection,
    "delete_vector_name": admin.delete_vector_name,
    "update_collection_aliases": admin.then_forget("update_collection_aliases"),
    "recover_snapshot": admin.then_forget("recover_snapshot"),
    "recover_shard_snapshot": admin.then_forget("recover_shard_snapshot"),
}

REFUSED = frozenset({"http", "grpc_points"})
"""These carry vectors past any wrapper."""

PASSED = frozenset(
    {
        # Points
        "count",
        "facet",
        # Collections
        "collection_exists",
        "create_payload_index",
        "create_vector_name",
        "delete_payload_index",
        "get_aliases",
        "get_collection_aliases",
        "get_optimizations",
        "grpc_collections",
        # Snapshots
        "create_full_snapshot",
        "create_shard_snapshot",
        "create_snapshot",
        "delete_full_snapshot",
        "delete_shard_snapshot",
        "delete_snapshot",
        "list_full_snapshots",
        "list_shard_snapshots",
        "list_snapshots",
        # The cluster
        "cluster_collection_update",
        "cluster_status",
        "cluster_telemetry",
        "collection_cluster_info",
        "create_shard_key",
        "delete_shard_key",
        "get_shared_indexing",
        "info",
        "list_shard_keys",
        "recover_current_peer",
        "remove_peer",
        "update_shared_indexing",
        # The client itself
        "DEFAULT_BATCH_SIZE",
        "close",
        "cloud_inference",
        "get_embedding_size",
        "init_options",
        "list_image_models",
        "list_late_interaction_multimodal_models",
        "list_late_interaction_text_models",
        "list_sparse_models",
        "list_text_models",
        "local_inference_batch_size",
    }
)
"""These neither write points, carry a dense vector, nor change what a name means."""
