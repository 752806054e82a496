"""The label formats: a reader for each, and what the readers share."""
