"""Pure functions that turn the facts about an engine into its state."""
