"""From users' files to stores, and from stores to batches."""
