"""What each command of fracconv-detect does."""
