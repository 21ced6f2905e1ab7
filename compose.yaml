# LEVERET_DEFAULT_PASS=... docker compose up -d
services:
  leveret:
    build: .
    restart: unless-stopped
    environment:
      # The first administrator. Only the first start needs the password, and fails without it.
      LEVERET_DEFAULT_USER: ${LEVERET_DEFAULT_USER:-admin}
      LEVERET_DEFAULT_PASS: ${LEVERET_DEFAULT_PASS:-}
    ports:
      # Other containers reach it by name. Remove "127.0.0.1:" to let other machines in.
      - "127.0.0.1:5672:5672"
      - "127.0.0.1:15672:15672"
    volumes:
      - data:/var/lib/leveret
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 1m

volumes:
  data:
