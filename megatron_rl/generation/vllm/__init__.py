"""Stock vLLM servers, over HTTP, as a generator and as the reference."""
