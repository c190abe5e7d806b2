# For `promtool test rules`. Each alert is quiet at one time, and fires at a later one.
rule_files: [alerts.yaml]
evaluation_interval: 5m
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="sealstore"}', values: 1x9 0x20 }
    alert_rule_test:
      - { alertname: SealstoreDown, eval_time: 12m }
      - alertname: SealstoreDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: critical }
            exp_annotations: { summary: "The daemon does not answer, so no other alert can fire. Read its log." }

  - interval: 1m
    input_series:
      - { series: 'up{job="sealstore"}', values: 1x9 stale }
    alert_rule_test:
      - { alertname: SealstoreDown, eval_time: 12m }
      - alertname: SealstoreDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: critical }
            exp_annotations: { summary: "The daemon does not answer, so no other alert can fire. Read its log." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_ready{job="sealstore", instance="writer"}', values: 1x19 0x30 }
      - { series: 'sealstore_ready{job="sealstore", instance="standby"}', values: 0x50 }
    alert_rule_test:
      - { alertname: SealstoreNotReady, eval_time: 30m }
      - alertname: SealstoreNotReady
        eval_time: 36m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: critical }
            exp_annotations: { summary: "No daemon serves the store. If it is blank or locked, its log has the command for the owner." }

  - interval: 5m
    input_series:
      - { series: 'sealstore_start_time_seconds{job="sealstore"}', values: 0 0 600 900 1200 }
    alert_rule_test:
      - { alertname: SealstoreRestarting, eval_time: 15m }
      - alertname: SealstoreRestarting
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning }
            exp_annotations: { summary: "The daemon keeps restarting. Read its log." }

  - interval: 5m
    input_series:
      - { series: 'sealstore_tenant_stalest_job_timestamp_seconds{job="sealstore", tenant="late"}', values: 3600x340 }
      - { series: 'sealstore_tenant_stalest_job_timestamp_seconds{job="sealstore", tenant="on-time"}', values: 3600x299 90000x40 }
      - { series: 'sealstore_tenant_stalest_job_timestamp_seconds{job="sealstore", tenant="new"}', values: 0x340 }
    alert_rule_test:
      - { alertname: SealstoreBackupLate, eval_time: 26h55m }
      - alertname: SealstoreBackupLate
        eval_time: 27h5m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning, tenant: late }
            exp_annotations: { summary: "late has a job with no complete backup for over 26 hours. Run `sealstore status`." }

  - interval: 5m
    input_series:
      - { series: 'sealstore_tenant_stalest_job_timestamp_seconds{job="sealstore", tenant="never"}', values: 0x340 }
      - { series: 'sealstore_tenant_stalest_job_timestamp_seconds{job="sealstore", tenant="on-time"}', values: 0x299 90000x40 }
    alert_rule_test:
      - { alertname: SealstoreNeverBackedUp, eval_time: 25h }
      - alertname: SealstoreNeverBackedUp
        eval_time: 27h
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning, tenant: never }
            exp_annotations: { summary: "never has no complete backup, or has a job with none." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_tenant_quota_used_bytes{job="sealstore", tenant="web"}', values: 90x19 91x30 }
      - { series: 'sealstore_tenant_quota_bytes{job="sealstore", tenant="web"}', values: 100x50 }
      - { series: 'sealstore_tenant_quota_used_bytes{job="sealstore", tenant="unlimited"}', values: 1000x50 }
    alert_rule_test:
      - { alertname: SealstoreQuotaNearlySpent, eval_time: 19m }
      - alertname: SealstoreQuotaNearlySpent
        eval_time: 36m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning, tenant: web }
            exp_annotations: { summary: "web has used over 90% of its quota." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_sessions_ended_total{job="sealstore", result="disk_full"}', values: 0x9 1x9 }
      - { series: 'sealstore_sessions_ended_total{job="sealstore", result="ok"}', values: 0+1x20 }
    alert_rule_test:
      - { alertname: SealstoreDiskFull, eval_time: 9m }
      - alertname: SealstoreDiskFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: critical, result: disk_full }
            exp_annotations: { summary: "Backups fail for lack of room. Add some, or forget snapshots and run `sealstore gc --now`." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_sessions_ended_total{job="sealstore", result="failed"}', values: 0x9 1x9 }
      - { series: 'sealstore_sessions_ended_total{job="sealstore", result="interrupted"}', values: 0+1x20 }
    alert_rule_test:
      - { alertname: SealstoreSessionsFailing, eval_time: 9m }
      - alertname: SealstoreSessionsFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning, result: failed }
            exp_annotations: { summary: "Sessions end in errors of the daemon or its storage. Read its log." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_damaged_snapshots{job="sealstore"}', values: 0x9 1x9 }
    alert_rule_test:
      - { alertname: SealstoreDamage, eval_time: 9m }
      - alertname: SealstoreDamage
        eval_time: 11m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: critical }
            exp_annotations: { summary: "Stored data is damaged beyond its parity. Run `sealstore check`, and then `sealstore repair`." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_unrepaired_damage{job="sealstore"}', values: 0x4 1x2 0x1 1x19 }
    alert_rule_test:
      - { alertname: SealstoreDamage, eval_time: 15m }
      - alertname: SealstoreDamage
        eval_time: 25m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: critical }
            exp_annotations: { summary: "Stored data is damaged beyond its parity. Run `sealstore check`, and then `sealstore repair`." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_scrub_damaged_total{job="sealstore"}', values: 0x9 1x9 }
    alert_rule_test:
      - { alertname: SealstoreDamage, eval_time: 9m }
      - alertname: SealstoreDamage
        eval_time: 11m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: critical }
            exp_annotations: { summary: "Stored data is damaged beyond its parity. Run `sealstore check`, and then `sealstore repair`." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_sessions_ended_total{job="sealstore", result="damaged"}', values: 0x9 1x9 }
    alert_rule_test:
      - { alertname: SealstoreDamage, eval_time: 9m }
      - alertname: SealstoreDamage
        eval_time: 11m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: critical, result: damaged }
            exp_annotations: { summary: "Stored data is damaged beyond its parity. Run `sealstore check`, and then `sealstore repair`." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_scrub_mended_total{job="sealstore"}', values: 0x9 1x9 }
    alert_rule_test:
      - { alertname: SealstoreBytesRotting, eval_time: 9m }
      - alertname: SealstoreBytesRotting
        eval_time: 11m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning }
            exp_annotations: { summary: "The scrubber has had to mend objects. Nothing is lost, but check the disk." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_upkeep_last_run_failed{job="sealstore", task="gc"}', values: 0x9 1x9 }
    alert_rule_test:
      - { alertname: SealstoreUpkeepFailed, eval_time: 9m }
      - alertname: SealstoreUpkeepFailed
        eval_time: 11m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning, task: gc }
            exp_annotations: { summary: "The last gc failed. Read the daemon's log." }

  - interval: 5m
    input_series:
      - { series: 'sealstore_start_time_seconds{job="sealstore"}', values: 0x900 }
    alert_rule_test:
      - { alertname: SealstoreGcLate, eval_time: 71h }
      - alertname: SealstoreGcLate
        eval_time: 73h
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning }
            exp_annotations: { summary: "No gc has ended for three days, so no retention is applied and no space is freed." }

  - interval: 5m
    input_series:
      - { series: 'sealstore_start_time_seconds{job="sealstore"}', values: 0x1000 }
      - { series: 'sealstore_upkeep_last_run_timestamp_seconds{job="sealstore", task="gc"}', values: _x24 7200x976 }
    alert_rule_test:
      - { alertname: SealstoreGcLate, eval_time: 73h }
      - alertname: SealstoreGcLate
        eval_time: 75h
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning }
            exp_annotations: { summary: "No gc has ended for three days, so no retention is applied and no space is freed." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_audit_failures_total{job="sealstore"}', values: 0x9 1x9 }
    alert_rule_test:
      - { alertname: SealstoreAuditFailing, eval_time: 9m }
      - alertname: SealstoreAuditFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning }
            exp_annotations: { summary: "Records cannot be written to the audit log. Check its file and its disk." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_tenant_failing_jobs{job="sealstore", tenant="web"}', values: 0x9 1x30 }
    alert_rule_test:
      - { alertname: SealstoreBackupFailing, eval_time: 5m }
      - alertname: SealstoreBackupFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning, tenant: web }
            exp_annotations: { summary: "web has a job whose newest snapshot is incomplete or damaged. Run `sealstore status`." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_tenant_freshest_job_timestamp_seconds{job="sealstore", tenant="web"}', values: 600x9 7200x30 }
    alert_rule_test:
      - { alertname: SealstoreBackupInFuture, eval_time: 5m }
      - alertname: SealstoreBackupInFuture
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning, tenant: web }
            exp_annotations: { summary: "web has a backup dated in the future, so its age is unknown. Check the server's clock." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_tenant_jobs_unknown{job="sealstore", tenant="web"}', values: 1x40 }
    alert_rule_test:
      - { alertname: SealstoreJobsUnknown, eval_time: 5m }
      - alertname: SealstoreJobsUnknown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning, tenant: web }
            exp_annotations: { summary: "Not all jobs of web can be judged. Run `sealstore check`." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_tenant_quota_refusing{job="sealstore", tenant="web"}', values: 0x9 1x30 }
    alert_rule_test:
      - { alertname: SealstoreQuotaRefusing, eval_time: 5m }
      - alertname: SealstoreQuotaRefusing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: sealstore, severity: critical, tenant: web }
            exp_annotations: { summary: "The quota of web refuses its backups. Raise it, or make room." }

  - interval: 1m
    input_series:
      - { series: 'sealstore_copy_last_success_timestamp_seconds{job="sealstore", copy="far"}', values: 0x1700 }
      - { series: 'sealstore_copy_locked_until_timestamp_seconds{job="sealstore", copy="far"}', values: 93600x1700 }
    alert_rule_test:
      - { alertname: SealstoreCopyLate, eval_time: 25h }
      - { alertname: SealstoreCopyUnlocked, eval_time: 25h }
      - alertname: SealstoreCopyLate
        eval_time: 27h
        exp_alerts:
          - exp_labels: { job: sealstore, severity: warning, copy: far }
            exp_annotations: { summary: "The copy far has had no good run for 26 hours. See why `sealstore replicate` fails." }
      - alertname: SealstoreCopyUnlocked
        eval_time: 27h
        exp_alerts:
          - exp_labels: { job: sealstore, severity: critical, copy: far }
            exp_annotations: { summary: "The lock on the copy far has ended. Run `sealstore replicate`, which renews it." }
