"""Engine replicas under Ray Serve. One process serves the API, with `ClusterService` as its client."""
