"""Registers the rollout. Every process of verl's imports this, whichever engine it uses."""

from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplicaRegistry


def _replica_class() -> type:
    # verl hides the errors of a plugin's import, but not those of its loader.
    from lockstep.integrations.verl.replica import LockstepReplica

    return LockstepReplica


base._ROLLOUT_REGISTRY["lockstep", "async"] = "lockstep.integrations.verl.rollout.LockstepRollout"
RolloutReplicaRegistry.register("lockstep", _replica_class)
