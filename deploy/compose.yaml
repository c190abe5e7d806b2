# An unshielded daemon with its store on an S3 server. Set the variables in deploy/.env:
#   OWNER     what `sealstore key generate` printed on the owner's machine
#   HOST      the name by which agents reach this machine
#   S3_SECRET at least 8 random characters
# After `docker compose up`, the daemon's log has the command that the owner must run.
name: sealstore

services:
  sealstore:
    build: { context: .., dockerfile: deploy/Dockerfile }
    command:
      - serve
      - --store=s3://backups/store
      - --listen=0.0.0.0:7457
      - --metrics=0.0.0.0:9457
      - --host=${HOST:?set HOST to the name by which agents reach this machine}
      - --owner=${OWNER:?set OWNER to the public key of the owner}
    environment:
      AWS_ENDPOINT_URL: http://s3:9000
      AWS_ACCESS_KEY_ID: sealstore
      AWS_SECRET_ACCESS_KEY: &secret ${S3_SECRET:?set S3_SECRET to at least 8 random characters}
    ports: ["7457:7457", "127.0.0.1:9457:9457"]
    volumes: ["home:/var/lib/sealstore"]
    tmpfs: [/tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits: { core: 0 }
    restart: unless-stopped
    depends_on:
      s3: { condition: service_healthy }

  s3:
    image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    # On a single drive, a folder is a bucket. The umask keeps the store from other users.
    entrypoint: [sh, -c, umask 077 && mkdir -p /data/backups && exec minio server /data]
    environment:
      MINIO_ROOT_USER: sealstore
      MINIO_ROOT_PASSWORD: *secret
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: ["objects:/data"]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 5s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

volumes:
  home:
  objects:
