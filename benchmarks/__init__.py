"""Times the operators against the best alternatives: `python -m benchmarks --help`."""
