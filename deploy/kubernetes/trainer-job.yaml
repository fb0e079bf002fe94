# Trainers for the cluster of example/. In them, `momentumd.connect()` needs no arguments.
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels:
        momentumd-client: "true" # The network policy lets in no other pod.
    spec:
      restartPolicy: OnFailure
      enableServiceLinks: false
      containers:
        - name: trainer
          image: registry.example.com/your-trainer
          command: [python, train.py]
          env:
            - name: MOMENTUMD_TARGET
              value: momentumd-0.momentumd:2222
            - name: MOMENTUMD_TLS_CA
              value: /etc/momentumd/keys/ca.pem
            - name: MOMENTUMD_TOKEN_FILE
              value: /etc/momentumd/keys/token
          volumeMounts:
            - name: keys
              mountPath: /etc/momentumd/keys
              readOnly: true
      volumes:
        - name: keys
          secret:
            secretName: momentumd-client
