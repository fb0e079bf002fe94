# Tasks are shards, not copies: training pauses while any one is away, and goes on when it is back.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: momentumd
  labels:
    app.kubernetes.io/name: momentumd
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: momentumd
