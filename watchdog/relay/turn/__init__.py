"""One generation request, from its arrival to its last byte, over any number of attempts."""
