# An unshielded daemon with its store on an S3 server. Set the variables in deploy/.env:
#   OWNER     what `sealstore key generate` printed on the owner's machine
#   HOST      the name by which agents reach this machine
#   S3_SECRET at least 8 random characters
# After `docker compose up`, the daemon's log has the command that the owner must run.
# If you ran this file when it had MinIO, first move the store as docs/reference/deployment.md says.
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
    build:
      dockerfile_inline: |
        FROM chrislusf/seaweedfs:4.18
        RUN apk add --no-cache e2fsprogs-extra && chmod 700 /data
        USER seaweed
    # SeaweedFS answers a put before it is on the disk, so chattr makes all its writes synchronous.
    # Only its S3 port asks for credentials, so its other parts listen on loopback. The umask keeps
    # the store from other users.
    entrypoint:
      - sh
      - -c
      - >-
        umask 077 && chattr -R +S /data && exec weed -logtostderr server -dir=/data
        -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
        -master.volumeSizeLimitMB=1024 -volume.max=0 -volume.preStopSeconds=0
        -s3 -s3.ip.bind=0.0.0.0 -s3.port=9000 -s3.port.iceberg=0 -s3.iam=false
    environment:
      AWS_ACCESS_KEY_ID: sealstore
      AWS_SECRET_ACCESS_KEY: *secret
      # By default each bucket takes seven volumes at a time, for which a small disk has no room.
      WEED_MASTER_VOLUME_GROWTH_COPY_1: "1"
    volumes: ["seaweedfs:/data"]
    healthcheck:
      # This also makes the bucket, which to the filer on port 8888 is a folder.
      test: >-
        curl -fs http://127.0.0.1:9000/healthz && bucket=http://127.0.0.1:8888/buckets/backups/
        && { curl -fso /dev/null $$bucket || curl -fsX POST $$bucket; }
      interval: 5s
      start_period: 1m
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

volumes:
  home:
  seaweedfs:
