"""Host batches to frameworks and devices."""
