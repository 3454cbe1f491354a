"""Rollouts for verl, as `actor_rollout_ref.rollout.name=lockstep`. See docs/guides/verl.md.

verl finds `plugin` through the entry point `verl.plugins`. This file imports nothing, so that the
actors that need neither verl nor torch start quickly.
"""
