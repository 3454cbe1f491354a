"""What scripts/gpu-check runs. It imports only the standard library, to start anywhere."""
