# A shielded daemon with its store in a bucket. The cluster needs Intel's SGX device plugin, with
# its EPC registration. Set the image and the ConfigMap's values, and make the credentials:
#   kubectl create secret generic sealstore-s3 --from-env-file=FILE_OF_AWS_VARIABLES
apiVersion: v1
kind: ConfigMap
metadata:
  name: sealstore
data:
  # What `sealstore key generate` printed on the owner's machine.
  owner: PUBLIC_KEY
  daemon.toml: |
    store = "s3://backups/store"

    [daemon]
    listen = "0.0.0.0:7457"
    hosts = ["backup.example"]
    enclave = "/usr/local/lib/sealstore.signed.so"
    metrics = "0.0.0.0:9457"
    log-format = "json"
    shutdown-grace = 60
  # Tells Intel's quote library where to get certificates and collateral. Set pccs_url, and on
  # Azure also collateral_service. docs/reference/sgx.md explains each setting.
  sgx_default_qcnl.conf: |
    {
      "pccs_url": "https://pccs.example:8081/sgx/certification/v4/",
      "use_secure_cert": true,
      "tcb_update_type": "early",
      "pck_cache_expire_hours": 168,
      "verify_collateral_cache_expire_hours": 0,
      "retry_times": 0
    }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sealstore
spec:
  # A store has one writer.
  replicas: 1
  serviceName: sealstore-metrics
  selector:
    matchLabels: { app.kubernetes.io/name: sealstore }
  template:
    metadata:
      labels: { app.kubernetes.io/name: sealstore }
    spec:
      # Keys are sealed to one processor, so on a node that is new to it the owner must `recover`.
      nodeSelector: { intel.feature.node.kubernetes.io/sgx: "true" }
      automountServiceAccountToken: false
      # They would set variables that start with SEALSTORE_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 7457
        runAsGroup: 7457
        fsGroup: 7457
        fsGroupChangePolicy: OnRootMismatch
        # The ids of the nodes' groups sgx and sgx_prv, unless the container runtime has
        # device_ownership_from_security_context set.
        supplementalGroups: []
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: sealstore
          image: registry.example/sealstore:sgx
          args: [serve, --config=/etc/sealstore/daemon.toml, --owner=$(OWNER)]
          env:
            - name: OWNER
              valueFrom:
                configMapKeyRef: { name: sealstore, key: owner }
          envFrom:
            - secretRef: { name: sealstore-s3 }
          ports:
            - { name: grpc, containerPort: 7457 }
            - { name: metrics, containerPort: 9457 }
          resources:
            requests: { cpu: "2", memory: 1Gi }
            limits:
              memory: 3Gi
              # The enclave's heap of 1,280 MiB, its stacks and its code.
              sgx.intel.com/epc: 1400Mi
              sgx.intel.com/enclave: 1
              sgx.intel.com/provision: 1
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 30
            timeoutSeconds: 10
          # Not /readyz: a blank or locked daemon has to be in the Service for its owner to reach it.
          readinessProbe:
            tcpSocket: { port: grpc }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: home, mountPath: /var/lib/sealstore }
            - { name: tmp, mountPath: /tmp }
            - { name: config, mountPath: /etc/sealstore, readOnly: true }
            - { name: config, mountPath: /etc/sgx_default_qcnl.conf, subPath: sgx_default_qcnl.conf, readOnly: true }
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: config, configMap: { name: sealstore } }
  volumeClaimTemplates:
    # Only caches, which are rebuilt from the bucket.
    - metadata: { name: home }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 50Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: sealstore
spec:
  # Agents check the daemon's own certificate, so nothing before it may end TLS.
  type: LoadBalancer
  selector: { app.kubernetes.io/name: sealstore }
  ports:
    - { name: grpc, port: 7457, targetPort: grpc }
---
apiVersion: v1
kind: Service
metadata:
  name: sealstore-metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: sealstore }
  ports:
    - { name: metrics, port: 9457, targetPort: metrics }
---
# The metrics name the tenants, and their port has no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sealstore
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: sealstore }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: grpc }]
    - ports: [{ port: metrics }]
      from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
