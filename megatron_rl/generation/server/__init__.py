"""The endpoint: an HTTP server through which any agent calls the policy, and by which its calls are recorded."""
