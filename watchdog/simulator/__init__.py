"""A stand-in engine with faults on demand, for the demo and the tests."""
