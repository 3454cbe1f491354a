"""What LLM and VerlEngine share: starting an engine, and running requests on it."""
