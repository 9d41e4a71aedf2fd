# Caddy with the module of this checkout.
FROM caddy:2.11.9-builder AS builder
COPY . /src
RUN xcaddy build --with github.com/caddyslidingratelimit/caddy-sliding-ratelimit@v0.0.0=/src

FROM caddy:2.11.9
COPY --from=builder /usr/bin/caddy /usr/bin/caddy
