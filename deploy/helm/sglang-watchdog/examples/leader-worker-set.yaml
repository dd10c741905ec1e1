# DeepSeek-V4-Flash as one engine on two nodes with four GPUs each. It needs LeaderWorkerSet 0.8.
model:
  path: /models/DeepSeek-V4-Flash
  volume:
    persistentVolumeClaim: {claimName: models}
engine:
  hosts: 2
  args:
    - --served-model-name=deepseek-ai/DeepSeek-V4-Flash
    - --tp-size=8
    - --tool-call-parser=deepseekv4
    - --reasoning-parser=deepseek-v4
  gpus: {count: 4}
  # Give the name under which your device plugin offers RDMA.
  rdma: {resource: rdma/hca, count: 1}
