"""Sampling responses: the Generator protocol and the scheduler, with one folder for each engine."""
