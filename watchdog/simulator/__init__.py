"""A stand-in for SGLang with faults on demand, for the demo and the tests."""
