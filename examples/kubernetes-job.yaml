# One run in a fleet: see docs/fleets.md. Validated against Kubernetes' schema, but never run on a cluster.
apiVersion: batch/v1
kind: Job
metadata:
  name: sandboxrun
spec:
  backoffLimit: 0 # a refusal is an answer, and every retry would count against the quotas
  activeDeadlineSeconds: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: run
          image: registry.example.com/sandboxrun-with-agent:latest
          args: [--repo, /workspace/repo, --policy, /policy/policy.yaml, --task, fix-tests, --, claude, -p, Fix the tests]
          env:
            - name: SANDBOXRUN_LEDGER
              valueFrom:
                secretKeyRef: {name: sandboxrun, key: ledger-url}
            - name: ANTHROPIC_API_KEY
              valueFrom:
                secretKeyRef: {name: sandboxrun, key: anthropic-api-key}
            - name: SANDBOXRUN_STATE_DIR
              value: /workspace/state # beside the clone, so that a held run outlasts the pod
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: workspace, mountPath: /workspace}
            - {name: policy, mountPath: /policy, readOnly: true}
            - {name: home, mountPath: /home/runner}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: workspace # holds a clone, owned by uid 10001, in repo/
          persistentVolumeClaim: {claimName: sandboxrun-workspace}
        - name: policy
          configMap: {name: sandboxrun-policy}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
