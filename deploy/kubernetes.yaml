# First: kubectl create secret generic cpu-backend --from-literal=api-key=KEY
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cpu-backend
spec:
  replicas: 1
  serviceName: cpu-backend
  selector:
    matchLabels: {app: cpu-backend}
  template:
    metadata:
      labels: {app: cpu-backend}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A service named vllm would set VLLM_PORT.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # Otherwise each start hashes the checkpoint again.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: localhost/cpu-backend:latest # Replace it with the name that you pushed.
          args:
            - HuggingFaceTB/SmolLM2-1.7B-Instruct
            - --quantization=cpu_int8
            - --host=0.0.0.0
            - --shutdown-timeout=60
            - --disable-access-log-for-endpoints=/health,/metrics
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: cpu-backend, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          # Threads and the KV cache follow the limits. Equal, whole requests can get whole cores.
          resources:
            requests: {cpu: "8", memory: 12Gi}
            limits: {cpu: "8", memory: 12Gi}
          startupProbe: # The first start downloads and packs the model.
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: cpu-backend
spec:
  selector: {app: cpu-backend}
  ports:
    - {name: http, port: 8000, targetPort: http}
