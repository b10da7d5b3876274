"""What a plan costs on a cluster, worked out from the programs that the engine would run."""
