# Unit tests of alerts.yml, with a sample a minute. Task `bad` must fire, after a time; task `good` comes near, and must not.
rule_files: [alerts.yml]
evaluation_interval: 30s

tests:
  - name: TaskDown
    interval: 1m
    input_series:
      - series: up{job="momentumd", task="bad", instance="a:9222"}
        values: 1 1 0x10
      - series: up{job="momentumd", task="good", instance="b:9222"}
        values: 1x12
      - series: up{job="momentumd", task="good", instance="b:9223"}
        values: 0x12
      - series: up{job="other", task="other"}
        values: 0x12
    alert_rule_test:
      - {alertname: MomentumdTaskDown, eval_time: 2m, exp_alerts: []}
      - alertname: MomentumdTaskDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: momentumd, task: bad}
            exp_annotations:
              summary: bad of momentumd is down.
              action: >-
                Read the end of its log and start it again; with --state-dir it recovers. If it is running, check its
                --metrics-port and the firewall.

  - name: NoTargets
    interval: 1m
    input_series:
      - series: up{job="other"}
        values: 1x20
      - series: up{job="momentumd", task="good"}
        values: 1x5 stale
    alert_rule_test:
      - {alertname: MomentumdNoTargets, eval_time: 10m, exp_alerts: []}
      - alertname: MomentumdNoTargets
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Prometheus knows of no momentumd task.
              action: >-
                Check that a task in http_sd_configs is running, and that its /targets can be reached from Prometheus.

  - name: PeerUnreachable
    interval: 1m
    input_series:
      - series: momentumd_peers{job="momentumd", task="good", state="down"}
        values: 0 1x10
      - series: up{job="momentumd", task="good"}
        values: 1x11
      - series: momentumd_peers{job="momentumd-b", task="good", state="down"}
        values: 1x11
      - series: up{job="momentumd-b", task="dead"}
        values: 0x11
    alert_rule_test:
      - {alertname: MomentumdPeerUnreachable, eval_time: 2m, exp_alerts: []}
      - alertname: MomentumdPeerUnreachable
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: momentumd}
            exp_annotations:
              summary: The tasks of momentumd cannot reach 1 of their peers.
              action: >-
                Run `momentumd status` to see which and why; check DNS, the firewall, certificates and tokens between
                the tasks.

  - name: NotReady
    interval: 1m
    input_series:
      - series: momentumd_ready{job="momentumd", task="bad"}
        values: 0x20
      - series: momentumd_ready{job="momentumd", task="good"}
        values: 0x10 1x10
    alert_rule_test:
      - {alertname: MomentumdNotReady, eval_time: 14m, exp_alerts: []}
      - alertname: MomentumdNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad}
            exp_annotations:
              summary: bad has not been ready for 15 minutes.
              action: >-
                Its /readyz and its log say whether it is recovering or draining; look for a slow disk or a device
                that does not start.

  - name: EventLoopStuck
    interval: 1m
    input_series:
      - series: momentumd_event_loop_lag_seconds{job="momentumd", task="bad"}
        values: 0 0 20+60x5
      - series: momentumd_event_loop_lag_seconds{job="momentumd", task="good"}
        values: 0 0 20 0x5
    alert_rule_test:
      - {alertname: MomentumdEventLoopStuck, eval_time: 2m, exp_alerts: []}
      - alertname: MomentumdEventLoopStuck
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: momentumd, task: bad}
            exp_annotations:
              summary: bad is running, but answers no request.
              action: >-
                Check its host for swapping or a hung disk, take a stack with `py-spy dump`, and restart it.

  - name: Restarting
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="momentumd", task="bad"}
        values: 1 2 3 4 4
      - series: process_start_time_seconds{job="momentumd", task="good"}
        values: 1 2 2 2 2
    alert_rule_test:
      - {alertname: MomentumdRestarting, eval_time: 2m, exp_alerts: []}
      - alertname: MomentumdRestarting
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad}
            exp_annotations:
              summary: bad has restarted 3 times in 30 minutes.
              action: >-
                Read the log before each restart. If the kernel killed it for memory, lower --memory-limit or give it
                more.

  - name: DeviceMemoryNearlyFull
    interval: 1m
    input_series:
      - series: momentumd_device_memory_used_bytes{job="momentumd", task="bad", device="GPU:0"}
        values: 95x10
      - series: momentumd_device_memory_used_bytes{job="momentumd", task="good", device="GPU:0"}
        values: 85x10
      - series: momentumd_device_memory_limit_bytes{job="momentumd", task="bad", device="GPU:0"}
        values: 100x10
      - series: momentumd_device_memory_limit_bytes{job="momentumd", task="good", device="GPU:0"}
        values: 100x10
    alert_rule_test:
      - {alertname: MomentumdDeviceMemoryNearlyFull, eval_time: 4m, exp_alerts: []}
      - alertname: MomentumdDeviceMemoryNearlyFull
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad, device: "GPU:0"}
            exp_annotations:
              summary: GPU:0 of bad is 95% full.
              action: >-
                New objects will be refused. Delete those that `momentumd variables` shows to be unused, raise the
                limit, or add tasks.

  - name: DeviceOutOfService
    interval: 1m
    input_series:
      - series: momentumd_device_state{job="momentumd", task="bad", device="TPU:0", state="crashed"}
        values: 1x10
      - series: momentumd_device_state{job="momentumd", task="good", device="TPU:0", state="crashed"}
        values: 0x10
      - series: momentumd_device_state{job="momentumd", task="bad", device="TPU:0", state="released"}
        values: 0x10
      - series: momentumd_device_state{job="momentumd", task="good", device="TPU:0", state="released"}
        values: 1x10
    alert_rule_test:
      - {alertname: MomentumdDeviceOutOfService, eval_time: 4m, exp_alerts: []}
      - alertname: MomentumdDeviceOutOfService
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: momentumd, task: bad, device: "TPU:0"}
            exp_annotations:
              summary: TPU:0 of bad has crashed, or is stuck shutting down or initializing.
              action: >-
                Read its log and the driver's, and restart the task; without --state-dir, restore a backup too.

  - name: RequestsFailing
    interval: 1m
    input_series:
      - series: momentumd_requests_total{job="momentumd", task="bad", transport="tcp", code="OK"}
        values: 0+90x15
      - series: momentumd_requests_total{job="momentumd", task="good", transport="tcp", code="OK"}
        values: 0+90x15
      - series: momentumd_requests_total{job="momentumd", task="bad", transport="grpc", code="RESOURCE_EXHAUSTED"}
        values: 0+10x15
      - series: momentumd_requests_total{job="momentumd", task="good", transport="grpc", code="CANCELLED"}
        values: 0+50x15
      - series: momentumd_requests_total{job="momentumd", task="good", transport="grpc", code="NOT_FOUND"}
        values: 0+1x15
    alert_rule_test:
      - {alertname: MomentumdRequestsFailing, eval_time: 4m, exp_alerts: []}
      - alertname: MomentumdRequestsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad}
            exp_annotations:
              summary: bad fails 10% of its requests.
              action: >-
                Find the code on the dashboard; the trainers' errors name the cause. RESOURCE_EXHAUSTED is usually
                full memory or a full disk.

  - name: RequestsQueueing
    interval: 1m
    input_series:
      - series: momentumd_queue_wait_seconds_sum{job="momentumd", task="bad", resource="memory"}
        values: 0+180x20
      - series: momentumd_queue_wait_seconds_sum{job="momentumd", task="good", resource="memory"}
        values: 0+30x20
      - series: momentumd_queue_wait_seconds_sum{job="momentumd", task="good", resource="object"}
        values: 0+180x20
    alert_rule_test:
      - {alertname: MomentumdRequestsQueueing, eval_time: 9m, exp_alerts: []}
      - alertname: MomentumdRequestsQueueing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad, resource: memory}
            exp_annotations:
              summary: Requests to bad keep waiting for memory.
              action: >-
                Raise --max-in-flight, or spread the objects over more tasks.

  - name: CallersRefused
    interval: 1m
    input_series:
      - series: grpc_server_handled_total{job="momentumd", task="bad", grpc_code="Unauthenticated"}
        values: 0+5x20
      - series: grpc_server_handled_total{job="momentumd", task="good", grpc_code="Unauthenticated"}
        values: 0 5x19
    alert_rule_test:
      - {alertname: MomentumdCallersRefused, eval_time: 9m, exp_alerts: []}
      - alertname: MomentumdCallersRefused
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad}
            exp_annotations:
              summary: bad keeps refusing callers for their token.
              action: >-
                If a token was just replaced, give the new one to every task and trainer; otherwise find out who can
                reach the port.

  - name: RoundStuck
    interval: 1m
    input_series:
      - series: momentumd_round_open_seconds{job="momentumd", task="bad"}
        values: 0+60x40
      - series: momentumd_round_open_seconds{job="momentumd", task="good"}
        values: 0+60x20 0+60x19
    alert_rule_test:
      - {alertname: MomentumdRoundStuck, eval_time: 30m, exp_alerts: []}
      - alertname: MomentumdRoundStuck
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad}
            exp_annotations:
              summary: A round on bad has waited 31m 0s for trainers.
              action: >-
                `momentumd status` names those that are missing. Restart them, or give the group a quorum.

  - name: RoundHeldUp
    interval: 1m
    input_series:
      - series: momentumd_rounds_held_up{job="momentumd", task="bad"}
        values: 1x5
      - series: momentumd_rounds_held_up{job="momentumd", task="good"}
        values: 1 1 0x3
    alert_rule_test:
      - {alertname: MomentumdRoundHeldUp, eval_time: 1m, exp_alerts: []}
      - alertname: MomentumdRoundHeldUp
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: momentumd, task: bad}
            exp_annotations:
              summary: A fault keeps a round on bad from closing.
              action: >-
                `momentumd status` gives the cause, usually a task that is down or a full disk. Once that is mended,
                the round goes on.

  - name: UpdateNormLeap
    interval: 1m
    input_series:
      - series: momentumd_norm_leaps_total{job="momentumd", task="bad"}
        values: 0x10 1x30
      - series: momentumd_norm_leaps_total{job="momentumd", task="good"}
        values: 3x40
    alert_rule_test:
      - {alertname: MomentumdUpdateNormLeap, eval_time: 9m, exp_alerts: []}
      - alertname: MomentumdUpdateNormLeap
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad}
            exp_annotations:
              summary: A group on bad has had an update with five times its usual norm.
              action: >-
                `momentumd status` shows which. If the run has diverged, restore a backup, and set clip_each or clip_norm.
      - {alertname: MomentumdUpdateNormLeap, eval_time: 30m, exp_alerts: []}

  - name: RoundsShort
    interval: 1m
    input_series:
      - series: momentumd_short_rounds_total{job="momentumd", task="bad"}
        values: 0+3x30
      - series: momentumd_short_rounds_total{job="momentumd", task="good"}
        values: 0+1x30
      - series: momentumd_rounds_total{job="momentumd", task="bad"}
        values: 0+4x30
      - series: momentumd_rounds_total{job="momentumd", task="good"}
        values: 0+4x30
    alert_rule_test:
      - {alertname: MomentumdRoundsShort, eval_time: 14m, exp_alerts: []}
      - alertname: MomentumdRoundsShort
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad}
            exp_annotations:
              summary: Most rounds on bad close without all their trainers.
              action: >-
                Its log names those left out. Replace them, lengthen grace_s, or lower the round's size.

  - name: GradientsTooStale
    interval: 1m
    input_series:
      - series: momentumd_stale_gradients_total{job="momentumd", task="bad"}
        values: 0+20x20
      - series: momentumd_stale_gradients_total{job="momentumd", task="good"}
        values: 0+5x20
      - series: momentumd_updates_total{job="momentumd", task="bad", kind="group"}
        values: 0+100x20
      - series: momentumd_updates_total{job="momentumd", task="good", kind="group"}
        values: 0+100x20
    alert_rule_test:
      - {alertname: MomentumdGradientsTooStale, eval_time: 9m, exp_alerts: []}
      - alertname: MomentumdGradientsTooStale
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad}
            exp_annotations:
              summary: bad drops many gradients as too stale.
              action: >-
                Find the slow trainers, which log a warning for each; or raise the group's max_staleness.

  - name: SnapshotsFailing
    interval: 1m
    input_series:
      - series: momentumd_snapshot_failures_total{job="momentumd", task="bad"}
        values: 0 0 0 1 1
      - series: momentumd_snapshot_failures_total{job="momentumd", task="good"}
        values: 2x4
    alert_rule_test:
      - {alertname: MomentumdSnapshotsFailing, eval_time: 2m, exp_alerts: []}
      - alertname: MomentumdSnapshotsFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: momentumd, task: bad}
            exp_annotations:
              summary: bad cannot write snapshots.
              action: >-
                Its log gives the disk's error. Free space in its --state-dir, for instance by deleting old backups.

  - name: UpdatesAtRisk
    interval: 1m
    input_series:
      - series: momentumd_loss_window_seconds{job="momentumd", task="bad"}
        values: 0+60x20
      - series: momentumd_loss_window_seconds{job="momentumd", task="good"}
        values: 30x20
      - series: momentumd_journal_unsynced_seconds{job="momentumd", task="bad"}
        values: 0x20
      - series: momentumd_journal_unsynced_seconds{job="momentumd", task="good"}
        values: 1x20
    alert_rule_test:
      - {alertname: MomentumdUpdatesAtRisk, eval_time: 17m, exp_alerts: []}
      - alertname: MomentumdUpdatesAtRisk
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad}
            exp_annotations:
              summary: Updates on bad have been kept off the disk for 19m 0s.
              action: >-
                Check the disk of its --state-dir for errors and load, and run `momentumd save`.

  - name: UpdatesAtRisk, by the journal
    interval: 1m
    input_series:
      - series: momentumd_loss_window_seconds{job="momentumd", task="bad"}
        values: 0x10
      - series: momentumd_loss_window_seconds{job="momentumd", task="good"}
        values: 0x10
      - series: momentumd_journal_unsynced_seconds{job="momentumd", task="bad"}
        values: 0+60x10
      - series: momentumd_journal_unsynced_seconds{job="momentumd", task="good"}
        values: 1x10
    alert_rule_test:
      - {alertname: MomentumdUpdatesAtRisk, eval_time: 3m, exp_alerts: []}
      - alertname: MomentumdUpdatesAtRisk
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad}
            exp_annotations:
              summary: Updates on bad have been kept off the disk for 5m 0s.
              action: >-
                Check the disk of its --state-dir for errors and load, and run `momentumd save`.

  - name: JournalFull
    interval: 1m
    input_series:
      - series: momentumd_journal_full{job="momentumd", task="bad"}
        values: 1x15
      - series: momentumd_journal_full{job="momentumd", task="good"}
        values: 0x8 1 0x6
    alert_rule_test:
      - {alertname: MomentumdJournalFull, eval_time: 4m, exp_alerts: []}
      - alertname: MomentumdJournalFull
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad}
            exp_annotations:
              summary: Updates on bad often wait for its disk.
              action: >-
                Use a faster disk, more tasks, or --durability snapshot.

  - name: BackupOld
    interval: 1m
    input_series:
      - series: momentumd_backup_age_seconds{job="momentumd", task="bad"}
        values: 0+60x20
      - series: momentumd_backup_interval_seconds{job="momentumd", task="bad"}
        values: 60x20
      - series: momentumd_backup_age_seconds{job="momentumd", task="good"}
        values: 0+60x20
      - series: momentumd_backup_interval_seconds{job="momentumd", task="good"}
        values: 600x20
    alert_rule_test:
      - {alertname: MomentumdBackupOld, eval_time: 8m, exp_alerts: []}
      - alertname: MomentumdBackupOld
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: momentumd, task: bad}
            exp_annotations:
              summary: The last good backup of momentumd is 10m 0s old.
              action: >-
                The log of this task says why each has failed. Check --backup-to, and every task's credentials for it.
