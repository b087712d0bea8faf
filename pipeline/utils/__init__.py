"""Errors, logging, atomic I/O, hashing and model identity. Imports no other package of `pipeline`."""
