# FERRULE_API_KEY=... docker compose -f docker/compose.yaml -f docker/compose.cuda.yaml up
services:
  ferrule:
    image: ferrule:cuda
    build:
      args:
        DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
