"""From listed images to batches: decoding in parallel, caching, streaming and sharding."""
