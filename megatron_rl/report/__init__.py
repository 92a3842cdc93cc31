"""Runs' folders to one HTML page. docs/report.md."""
