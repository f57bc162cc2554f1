"""Rows to batches: the same code in an actor and in local mode."""
