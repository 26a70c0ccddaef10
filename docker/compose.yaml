# FERRULE_API_KEY=... docker compose -f docker/compose.yaml up
name: ferrule

services:
  ferrule:
    image: ferrule:cpu
    # Never pull an image of the same name from a registry.
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      FERRULE_API_KEY: ${FERRULE_API_KEY:?choose a key that clients must send}
      # Passed on when set.
      FERRULE_MODEL:
      HF_TOKEN:
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - data:/data
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # Longer than the server's drain timeout for in-flight requests.
    stop_grace_period: 30s

volumes:
  data:
