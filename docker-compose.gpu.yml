# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  sharpserve:
    build:
      target: cuda
    image: sharpserve:cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
