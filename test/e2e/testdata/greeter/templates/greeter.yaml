apiVersion: v1
kind: Pod
metadata:
  name: greeter
  labels: {app: greeter}
spec:
  dnsPolicy: Default
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: lab.invalid/busybox:1
      imagePullPolicy: Never
      command: [sh, -c, "echo hello from the greeter >/www/index.html && exec httpd -f -p 8080 -h /www"]
---
apiVersion: v1
kind: Service
metadata:
  name: greeter
spec:
  selector: {app: greeter}
  ports:
    - {name: listed, port: 80, targetPort: 8080}
    - {name: unlisted, port: 81, targetPort: 8080}
