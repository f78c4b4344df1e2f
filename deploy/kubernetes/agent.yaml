# The agent, inside the cluster. Set its image and MUSTER_URL, and give it its token:
#   kubectl --namespace muster-system create secret generic muster-token --from-file token
apiVersion: apps/v1
kind: Deployment
metadata: {name: muster-agent, namespace: muster-system}
spec:
  # Two agents must never serve one cluster at once. Jobs run on while there is none.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: muster-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: muster-agent}
    spec:
      serviceAccountName: muster-agent
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: muster
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - kubernetes
            - --token-file=/etc/muster/token
            - --state=/var/lib/muster/agent
            - --namespace=muster-jobs
            # A ReadWriteMany claim in each namespace. Without one, jobs cannot checkpoint.
            - --store=claim:muster-store
          env:
            - {name: MUSTER_URL, value: "https://muster.example.com"}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/muster, readOnly: true}
            - {name: state, mountPath: /var/lib/muster}
      volumes:
        - name: token
          secret: {secretName: muster-token}
        - name: state
          persistentVolumeClaim: {claimName: muster-agent}
---
# Holds the logs of running pods, of which kubelets keep only the last part.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: muster-agent, namespace: muster-system}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
