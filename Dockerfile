# The full image, because the TLS library and the allocator need its C compiler.
FROM rust:1.95-bookworm AS build
WORKDIR /build
COPY Cargo.toml Cargo.lock ./
COPY src src
# `tarpit demo` embeds one of the examples.
COPY examples examples
RUN cargo build --release --locked --bin tarpit

FROM debian:bookworm-slim
# The roots that https:// and tls:// upstreams are checked against.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /build/target/release/tarpit /usr/local/bin/tarpit
RUN install -d -o 65532 -g 65532 /var/lib/tarpit
ENV TARPIT_STATE_DIR=/var/lib/tarpit
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["tarpit"]
CMD ["--help"]
