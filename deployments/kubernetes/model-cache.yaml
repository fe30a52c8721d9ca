# The volume in which all runs keep their downloaded models. Its storage class must allow several nodes to write.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: audiotok-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 20Gi
