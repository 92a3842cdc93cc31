"""Agents for the environments of other projects, which run in processes of their own."""
