"""Finds the engine flag that a failure depends on, by launching the engine with flags changed."""
