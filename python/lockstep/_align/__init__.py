"""The parts of lockstep.align. They import torch, which the package does not otherwise need."""
