# From the repository's root:
#   docker build -f deploy/Dockerfile -t sealstore .                      unshielded, and the agent
#   docker build -f deploy/Dockerfile -t sealstore:sgx --target sgx .     after `enclave/build hardware`

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --package sealstore --features sgx \
    && cp target/release/sealstore /sealstore

FROM ubuntu:24.04 AS base
# A new volume takes its owner from the folder that it is mounted on.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 7457 -g 7457 -m 700 /var/lib/sealstore /srv/sealstore
COPY --from=build /sealstore /usr/local/bin/sealstore
COPY LICENSE /usr/share/doc/sealstore/
ENV SEALSTORE_HOME=/var/lib/sealstore HOME=/var/lib/sealstore
EXPOSE 7457 9457
ENTRYPOINT ["sealstore"]
CMD ["serve", "--store", "/srv/sealstore", "--listen", "0.0.0.0:7457"]

FROM base AS sgx
ADD --chmod=644 https://download.01.org/intel-sgx/sgx_repo/ubuntu/intel-sgx-deb.key /etc/apt/keyrings/intel-sgx.asc
# Intel's provider loads libcurl at run time, and its package does not depend on it.
RUN echo 'deb [signed-by=/etc/apt/keyrings/intel-sgx.asc] https://download.01.org/intel-sgx/sgx_repo/ubuntu noble main' \
        >/etc/apt/sources.list.d/intel-sgx.list \
    && apt-get update \
    && apt-get install -y --no-install-recommends \
        libsgx-urts libsgx-dcap-ql libsgx-dcap-quote-verify libsgx-dcap-default-qpl libcurl4t64 \
    && rm -rf /var/lib/apt/lists/*
# Mount a copy that names your caching service over this one.
COPY --chmod=644 deploy/sgx_default_qcnl.conf /etc/sgx_default_qcnl.conf
# Built outside, so that it is the very enclave whose measurement the owner has compared.
COPY enclave/target/sealstore-store-hardware.signed.so /usr/local/lib/sealstore.signed.so
USER 7457:7457

FROM base
USER 7457:7457
