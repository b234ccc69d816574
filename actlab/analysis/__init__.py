"""Judging results: diagnosis, expectations and regression. Results in, results out."""
