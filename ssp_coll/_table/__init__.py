"""The table behind the API: its state, its shard and its checkpoints."""
