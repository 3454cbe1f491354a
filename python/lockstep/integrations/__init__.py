"""What RL frameworks need in order to use Lockstep. Each module needs its framework."""
