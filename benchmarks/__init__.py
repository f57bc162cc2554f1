"""rayloader beside other loaders (`python -m benchmarks`), and at scale (`benchmarks.scale`)."""
