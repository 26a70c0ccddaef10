# ferrule on Ray Serve: `serve run serve.yaml`. See docs/deployment.md.

http_options:
  # Any address other than loopback needs FERRULE_API_KEY, set on every node before Ray starts.
  host: 127.0.0.1
  port: 8000

applications:
  - name: ferrule
    import_path: ferrule.server.cluster:build
    route_prefix: /
    # Any setting from config.yaml, except host, port, api_key and models.
    args:
      model: smollm3
    deployments:
      - name: Replica
        # To let Ray choose the number, replace this line with:
        #   autoscaling_config: {min_replicas: 1, max_replicas: 8, target_ongoing_requests: 4}
        num_replicas: 2
        # A replica with this many requests is full, and the next one spills over to another.
        max_ongoing_requests: 8
        ray_actor_options:
          # The engine runs this many threads.
          num_cpus: 2
          # 1 gives each replica a GPU of its own, and 0.5 puts two on each.
          num_gpus: 0
