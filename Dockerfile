FROM rust:1-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin leveret && chmod 644 deploy/image.toml

FROM debian:trixie-slim
# The certificates are for commands that reach another broker over TLS, such as `leveret move`.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home leveret \
    && install -d -o leveret -g leveret /var/lib/leveret
COPY --from=build /source/target/release/leveret /usr/local/bin/leveret
COPY --from=build /source/deploy/image.toml /usr/local/share/leveret-image.toml
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# The image's defaults are in a file, since variables would override the user's settings file.
ENV LEVERET_BASE_CONFIG=/usr/local/share/leveret-image.toml
VOLUME /var/lib/leveret
EXPOSE 5672 15672
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["leveret", "health"]
ENTRYPOINT ["leveret"]
CMD ["serve"]
