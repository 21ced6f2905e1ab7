# Three nodes on one machine, to try a cluster. To survive the loss of a machine, each needs one of its own.
# LEVERET_CLUSTER_SECRET=$(openssl rand -hex 32) LEVERET_DEFAULT_PASS=... docker compose -f deploy/compose.cluster.yaml up -d
name: leveret-cluster

x-node: &node
  build: ..
  restart: unless-stopped
  environment:
    # Every `up` needs the secret. Only the first needs the administrator's password.
    LEVERET_CLUSTER_SECRET: ${LEVERET_CLUSTER_SECRET:-}
    LEVERET_DEFAULT_USER: ${LEVERET_DEFAULT_USER:-admin}
    LEVERET_DEFAULT_PASS: ${LEVERET_DEFAULT_PASS:-}
    LEVERET_PEERS: a=a:25672,b=b:25672,c=c:25672
    LEVERET_PEER_LISTEN: 0.0.0.0:25672
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 1m

services:
  a:
    <<: *node
    command: [serve, --node, a]
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    volumes: ["data-a:/var/lib/leveret"]
  b:
    <<: *node
    command: [serve, --node, b]
    ports: ["127.0.0.1:5673:5672", "127.0.0.1:15673:15672"]
    volumes: ["data-b:/var/lib/leveret"]
  c:
    <<: *node
    command: [serve, --node, c]
    ports: ["127.0.0.1:5674:5672", "127.0.0.1:15674:15672"]
    volumes: ["data-c:/var/lib/leveret"]

# Compose would read a name of one letter as a Windows drive.
volumes:
  data-a:
  data-b:
  data-c:
