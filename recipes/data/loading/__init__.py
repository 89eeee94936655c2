"""Load images into batches: decoding in parallel, caching, streaming and sharding."""
