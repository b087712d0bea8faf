"""Import and hash the user's reward and judge functions."""
