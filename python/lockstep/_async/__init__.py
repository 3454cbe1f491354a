"""The parts of AsyncLLM."""
