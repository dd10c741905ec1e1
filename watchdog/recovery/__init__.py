"""One pure policy says when to restart; one file per way of restarting."""
