"""The engines as the relay sees them, and which requests may go to each now."""
