"""Arrow in: files, views and blocks."""
