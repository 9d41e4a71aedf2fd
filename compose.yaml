# Two nodes that share one count through Redis:
#
#   docker compose up --build
#   curl -i localhost:8081 localhost:8082 localhost:8081 localhost:8082
#   docker compose exec node-1 caddy sliding-ratelimit top

x-node: &node
  build: .
  restart: unless-stopped
  depends_on: [redis]

services:
  # Each node has its own /data, where it saves bans, grants and what Redis has missed.
  node-1:
    <<: *node
    ports: ["127.0.0.1:8081:8080"]
    volumes: ["./contrib/docker:/etc/caddy:ro", "node-1:/data"]
  node-2:
    <<: *node
    ports: ["127.0.0.1:8082:8080"]
    volumes: ["./contrib/docker:/etc/caddy:ro", "node-2:/data"]
  redis:
    image: redis:8
    command: redis-server --appendonly yes --maxmemory-policy noeviction
    restart: unless-stopped
    volumes: ["redis:/data"]

volumes:
  node-1:
  node-2:
  redis:
