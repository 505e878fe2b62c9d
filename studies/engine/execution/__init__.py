"""Running jobs: Ray Tune, the cluster and the trial loop."""
