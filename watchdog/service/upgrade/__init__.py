"""Hands a running watchdog over to the installed version, with no pause in its traffic."""
