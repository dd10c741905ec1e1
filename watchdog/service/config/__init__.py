"""The whole configuration, and how it is read from flags, the environment and a file."""
