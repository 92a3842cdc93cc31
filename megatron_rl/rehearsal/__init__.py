"""A user's own job, run on CPUs with a shrunken model and held against transformers."""
