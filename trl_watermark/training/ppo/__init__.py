"""PPO with a detector that trains alongside."""
