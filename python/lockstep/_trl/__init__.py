"""What lockstep.integrations.trl puts in place of TRL's vLLM code. See docs/guides/trl.md."""
