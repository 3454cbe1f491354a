"""Starts the clusters. The checks are in on_ray/, which a driver runs with its own pytest."""

from pathlib import Path

import pytest

ON_RAY = Path(__file__).parent / "on_ray"


def check(cluster, *files):
    # The workers import these files' functions by name, which the usual import mode would change.
    options = "--import-mode=prepend --noconftest -p no:cacheprovider -q --tb=short".split()
    print(cluster.python("-m", "pytest", *options, *files, cwd=ON_RAY, timeout=3000).stdout)


def test_verl_drives_a_hybrid_replica(verl_cluster):
    with verl_cluster(1) as cluster:
        check(cluster, "settings.py", "hybrid.py")


@pytest.mark.long
def test_the_other_modes_and_layouts(verl_cluster):
    with verl_cluster(2, 1) as cluster:
        check(cluster, "layouts.py")
