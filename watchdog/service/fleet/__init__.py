"""Joins the watchdog before a router to those of the engines behind it."""
