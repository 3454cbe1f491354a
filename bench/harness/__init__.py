"""What all the benchmarks share: their flags, rounds and reports, and the jobs that they run."""
