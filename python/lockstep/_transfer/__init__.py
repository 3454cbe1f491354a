"""Both ends of a weight update that a trainer broadcasts to `lockstep serve`."""
