"""The admin listener: metrics, API and status page."""
