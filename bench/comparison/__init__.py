"""The contenders of bench/compare.py and bench/compare_gpu.py, and their results."""
