apiVersion: apps/v1
kind: Deployment
metadata:
  name: demur
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: demur}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: demur}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Otherwise Kubernetes would set DEMUR_PORT to the URL of the Service `demur`.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: demur}
      containers:
        - name: demur
          image: demur
          args: [serve]
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - secretRef: {name: demur}
          env:
            # Required explicitly: without it, a pod would write the audit log to ephemeral storage.
            - name: DEMUR_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: demur, key: DEMUR_DATABASE_URL}
          resources:
            # There is a worker for each core of the limit.
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 6Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            # 15 minutes: a new replica copies the model, of up to 5 GiB, from the database.
            failureThreshold: 450
          # Not /readyz: a restart does not bring the database back.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          lifecycle:
            # Requests still arrive until the endpoint removal has propagated to every node.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: home, mountPath: /var/lib/demur}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
