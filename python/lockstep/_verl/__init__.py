"""The parts of VerlEngine. They import torch."""
