"""Responses to scores: built-in and users' functions, judges, and the processes that run them."""
