"""The fracconv-detect command: its arguments in app.py, and a file for each command."""
