"""Edits of initial values, as data, from a trace and its findings."""
