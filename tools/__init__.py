"""Building and checking the project. Nothing here is installed."""
