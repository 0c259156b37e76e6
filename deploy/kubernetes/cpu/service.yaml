apiVersion: v1
kind: Service
metadata:
  name: demur
spec:
  selector: {app.kubernetes.io/name: demur}
  ports:
    - {name: http, port: 8000, targetPort: http}
