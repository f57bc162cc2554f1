"""Samples or columns to one batch. Usable without Ray."""
