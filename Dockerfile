FROM rust:1-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin leveret

FROM debian:trixie-slim
RUN useradd --uid 10001 --user-group --no-create-home leveret \
    && install -d -o leveret -g leveret /var/lib/leveret
COPY --from=build /source/target/release/leveret /usr/local/bin/leveret
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENV LEVERET_LISTEN=0.0.0.0:5672
ENV LEVERET_HTTP=0.0.0.0:15672
ENV LEVERET_DATA_DIR=/var/lib/leveret
VOLUME /var/lib/leveret
EXPOSE 5672 15672
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["leveret", "health"]
ENTRYPOINT ["leveret"]
CMD ["serve"]
