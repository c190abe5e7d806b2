# These expect the daemons in a scrape job called sealstore.
groups:
  - name: sealstore
    rules:
      - alert: SealstoreDown
        expr: up{job="sealstore"} == 0 or absent(up{job="sealstore"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The daemon does not answer, so no other alert can fire. Read its log.

      - alert: SealstoreNotReady
        expr: max by (job) (sealstore_ready) == 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: No daemon serves the store. If it is blank or locked, its log has the command for the owner.

      - alert: SealstoreRestarting
        expr: changes(sealstore_start_time_seconds[1h]) >= 3
        labels: { severity: warning }
        annotations:
          summary: The daemon keeps restarting. Read its log.

      - alert: SealstoreBackupLate
        expr: time() - (max by (job, tenant) (sealstore_tenant_stalest_job_timestamp_seconds) > 0) > 26 * 3600
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.tenant }} has a job with no complete backup for over 26 hours. Run `sealstore status`."

      - alert: SealstoreBackupFailing
        expr: max by (job, tenant) (sealstore_tenant_failing_jobs) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.tenant }} has a job whose newest snapshot is incomplete or damaged. Run `sealstore status`."

      - alert: SealstoreBackupInFuture
        expr: max by (job, tenant) (sealstore_tenant_freshest_job_timestamp_seconds) - time() > 15 * 60
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.tenant }} has a backup dated in the future, so its age is unknown. Check the server's clock."

      - alert: SealstoreJobsUnknown
        expr: max by (job, tenant) (sealstore_tenant_jobs_unknown) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Not all jobs of {{ $labels.tenant }} can be judged. Run `sealstore check`."

      - alert: SealstoreNeverBackedUp
        expr: max by (job, tenant) (sealstore_tenant_stalest_job_timestamp_seconds) == 0
        for: 26h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.tenant }} has no complete backup, or has a job with none."

      - alert: SealstoreQuotaRefusing
        expr: max by (job, tenant) (sealstore_tenant_quota_refusing) == 1
        labels: { severity: critical }
        annotations:
          summary: "The quota of {{ $labels.tenant }} refuses its backups. Raise it, or make room."

      - alert: SealstoreQuotaNearlySpent
        expr: sealstore_tenant_quota_used_bytes / sealstore_tenant_quota_bytes > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.tenant }} has used over 90% of its quota."

      - alert: SealstoreDiskFull
        expr: increase(sealstore_sessions_ended_total{result="disk_full"}[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: Backups fail for lack of room. Add some, or forget snapshots and run `sealstore gc --now`.

      - alert: SealstoreSessionsFailing
        expr: increase(sealstore_sessions_ended_total{result="failed"}[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: Sessions end in errors of the daemon or its storage. Read its log.

      - alert: SealstoreDamage
        expr: >-
          sealstore_damaged_snapshots > 0
          or min_over_time(sealstore_unrepaired_damage[10m]) > 0
          or increase(sealstore_scrub_damaged_total[1d]) > 0
          or increase(sealstore_sessions_ended_total{result="damaged"}[1d]) > 0
        labels: { severity: critical }
        annotations:
          summary: Stored data is damaged beyond its parity. Run `sealstore check`, and then `sealstore repair`.

      - alert: SealstoreBytesRotting
        expr: increase(sealstore_scrub_mended_total[1d]) > 0
        labels: { severity: warning }
        annotations:
          summary: The scrubber has had to mend objects. Nothing is lost, but check the disk.

      - alert: SealstoreUpkeepFailed
        expr: sealstore_upkeep_last_run_failed == 1
        labels: { severity: warning }
        annotations:
          summary: "The last {{ $labels.task }} failed. Read the daemon's log."

      # The time of the last run is absent after a restart, so the start stands in for it.
      - alert: SealstoreGcLate
        expr: >-
          time() - (
            max by (job) (sealstore_upkeep_last_run_timestamp_seconds{task="gc"})
            or min by (job) (sealstore_start_time_seconds)
          ) > 3 * 86400
        labels: { severity: warning }
        annotations:
          summary: No gc has ended for three days, so no retention is applied and no space is freed.

      - alert: SealstoreCopyLate
        expr: time() - sealstore_copy_last_success_timestamp_seconds > 26 * 3600
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The copy {{ $labels.copy }} has had no good run for 26 hours. See why `sealstore replicate` fails."

      - alert: SealstoreCopyUnlocked
        expr: sealstore_copy_locked_until_timestamp_seconds < time()
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "The lock on the copy {{ $labels.copy }} has ended. Run `sealstore replicate`, which renews it."

      - alert: SealstoreAuditFailing
        expr: increase(sealstore_audit_failures_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: Records cannot be written to the audit log. Check its file and its disk.
