"""Benchmarks. As a regular package it cannot be hidden by an installed one of the same name."""
