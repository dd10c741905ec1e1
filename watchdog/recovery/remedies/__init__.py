"""Remedies for an engine that serves wrong answers: a flush, a bypass, a cap or a restart."""
