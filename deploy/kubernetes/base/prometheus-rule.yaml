# Made from deploy/prometheus/alerts.yml by `make references`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: momentumd
  labels:
    app.kubernetes.io/name: momentumd
    release: kube-prometheus-stack
spec:
  groups:
    - name: momentumd
      rules:
        # Two lists of targets may give one task two addresses for a while; it is up if either answers.
        - alert: MomentumdTaskDown
          expr: max by (namespace, job, task) (up{job=~"momentumd.*"}) == 0
          for: 30s
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.task }} of {{ $labels.job }} is down."
            action: >-
              Read the end of its log and start it again; with --state-dir it recovers. If it is running, check its
              --metrics-port and the firewall.

        - alert: MomentumdNoTargets
          expr: absent(up{job=~"momentumd.*"})
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Prometheus knows of no momentumd task."
            action: >-
              Check that a task in http_sd_configs is running, and that its /targets can be reached from Prometheus.

        # For what Prometheus cannot see: a cut between tasks, or a pod that has left its discovery.
        - alert: MomentumdPeerUnreachable
          expr: |
            max by (namespace, job) (momentumd_peers{state="down"}) > 0
            unless on (namespace, job) max by (namespace, job, task) (up{job=~"momentumd.*"}) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "The tasks of {{ $labels.job }} cannot reach {{ $value }} of their peers."
            action: >-
              Run `momentumd status` to see which and why; check DNS, the firewall, certificates and tokens between the
              tasks.

        - alert: MomentumdNotReady
          expr: momentumd_ready == 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.task }} has not been ready for 15 minutes."
            action: >-
              Its /readyz and its log say whether it is recovering or draining; look for a slow disk or a device that
              does not start.

        - alert: MomentumdEventLoopStuck
          expr: momentumd_event_loop_lag_seconds > 10
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.task }} is running, but answers no request."
            action: >-
              Check its host for swapping or a hung disk, take a stack with `py-spy dump`, and restart it.

        - alert: MomentumdRestarting
          expr: changes(process_start_time_seconds{job=~"momentumd.*"}[30m]) >= 3
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.task }} has restarted {{ $value }} times in 30 minutes."
            action: >-
              Read the log before each restart. If the kernel killed it for memory, lower --memory-limit or give it
              more.

        - alert: MomentumdDeviceMemoryNearlyFull
          expr: momentumd_device_memory_used_bytes / momentumd_device_memory_limit_bytes > 0.9
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.device }} of {{ $labels.task }} is {{ $value | humanizePercentage }} full."
            action: >-
              New objects will be refused. Delete those that `momentumd variables` shows to be unused, raise the limit,
              or add tasks.

        # A TPU system that has been shut down is `released`, which someone asked for.
        - alert: MomentumdDeviceOutOfService
          expr: max without (state) (momentumd_device_state{state=~"crashed|draining|restoring"}) == 1
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.device }} of {{ $labels.task }} has crashed, or is stuck shutting down or initializing."
            action: >-
              Read its log and the driver's, and restart the task; without --state-dir, restore a backup too.

        - alert: MomentumdRequestsFailing
          expr: |
            sum without (transport, code) (rate(momentumd_requests_total{code!~"OK|CANCELLED"}[5m]))
            / sum without (transport, code) (rate(momentumd_requests_total[5m])) > 0.05
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.task }} fails {{ $value | humanizePercentage }} of its requests."
            action: >-
              Find the code on the dashboard; the trainers' errors name the cause. RESOURCE_EXHAUSTED is usually full
              memory or a full disk.

        # Seconds waited in a second: the mean number of requests that are waiting.
        - alert: MomentumdRequestsQueueing
          expr: rate(momentumd_queue_wait_seconds_sum{resource="memory"}[5m]) > 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Requests to {{ $labels.task }} keep waiting for memory."
            action: >-
              Raise --max-in-flight, or spread the objects over more tasks.

        - alert: MomentumdCallersRefused
          expr: |
            sum by (namespace, job, task) (
              rate(grpc_server_handled_total{job=~"momentumd.*", grpc_code="Unauthenticated"}[5m])
            ) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.task }} keeps refusing callers for their token."
            action: >-
              If a token was just replaced, give the new one to every task and trainer; otherwise find out who can reach
              the port.

        # Set this above the time by which your slowest trainer usually trails your fastest.
        - alert: MomentumdRoundStuck
          expr: momentumd_round_open_seconds > 1800
          labels: {severity: warning}
          annotations:
            summary: "A round on {{ $labels.task }} has waited {{ $value | humanizeDuration }} for trainers."
            action: >-
              `momentumd status` names those that are missing. Restart them, or give the group a quorum.

        - alert: MomentumdRoundHeldUp
          expr: momentumd_rounds_held_up > 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "A fault keeps a round on {{ $labels.task }} from closing."
            action: >-
              `momentumd status` gives the cause, usually a task that is down or a full disk. Once that is mended, the
              round goes on.

        - alert: MomentumdRoundsShort
          expr: increase(momentumd_short_rounds_total[30m]) / increase(momentumd_rounds_total[30m]) > 0.5
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Most rounds on {{ $labels.task }} close without all their trainers."
            action: >-
              Its log names those left out. Replace them, lengthen grace_s, or lower the round's size.

        - alert: MomentumdUpdateNormLeap
          expr: increase(momentumd_norm_leaps_total[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "A group on {{ $labels.task }} has had an update with five times its usual norm."
            action: >-
              `momentumd status` shows which. If the run has diverged, restore a backup, and set clip_each or clip_norm.

        - alert: MomentumdGradientsTooStale
          expr: |
            rate(momentumd_stale_gradients_total[5m])
            > 0.1 * sum without (kind) (rate(momentumd_updates_total[5m]))
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.task }} drops many gradients as too stale."
            action: >-
              Find the slow trainers, which log a warning for each; or raise the group's max_staleness.

        - alert: MomentumdSnapshotsFailing
          expr: increase(momentumd_snapshot_failures_total[15m]) > 0
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.task }} cannot write snapshots."
            action: >-
              Its log gives the disk's error. Free space in its --state-dir, for instance by deleting old backups.

        # Keep these above the intervals between snapshots and between syncs.
        - alert: MomentumdUpdatesAtRisk
          expr: momentumd_loss_window_seconds > 900 or momentumd_journal_unsynced_seconds > 60
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "Updates on {{ $labels.task }} have been kept off the disk for {{ $value | humanizeDuration }}."
            action: >-
              Check the disk of its --state-dir for errors and load, and run `momentumd save`.

        - alert: MomentumdJournalFull
          expr: avg_over_time(momentumd_journal_full[10m]) > 0.25
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Updates on {{ $labels.task }} often wait for its disk."
            action: >-
              Use a faster disk, more tasks, or --durability snapshot.

        # A backup is as old as its cut, so this allows for one that fails, or that takes a whole interval to copy.
        - alert: MomentumdBackupOld
          expr: momentumd_backup_age_seconds > 3 * momentumd_backup_interval_seconds
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The last good backup of {{ $labels.job }} is {{ $value | humanizeDuration }} old."
            action: >-
              The log of this task says why each has failed. Check --backup-to, and every task's credentials for it.
