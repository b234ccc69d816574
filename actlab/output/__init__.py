"""Showing results: the folder, the terminal, figures and the report."""
