"""The kernel sets that this machine runs."""

import json

from support.cli import lockstep

KERNEL_SETS = json.loads(lockstep("info", "--json").stdout)["kernel_sets"]
*SLOWER_KERNEL_SETS, BEST_KERNEL_SET = KERNEL_SETS


def using(kernel_set):
    return {"LOCKSTEP_CPU_ISA": kernel_set}
