"""Adapters for other training frameworks. Each imports its framework; `fracconv` does not."""
