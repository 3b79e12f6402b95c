"""Errors, files, the console, devices and processes."""
