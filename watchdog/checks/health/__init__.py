"""Probes gather evidence; one pure function turns it into a state and a reason."""
