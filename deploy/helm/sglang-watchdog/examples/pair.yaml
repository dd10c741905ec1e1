# DeepSeek-V4-Flash as a prefill/decode pair with four GPUs each, behind a router that discovers them.
# To add a decode server, raise decode.replicas. To spread a half over several nodes, give it `hosts`.
model:
  path: /models/DeepSeek-V4-Flash
  volume:
    persistentVolumeClaim: {claimName: models}
engine:
  args:
    - --served-model-name=deepseek-ai/DeepSeek-V4-Flash
    - --tp-size=4
    - --tool-call-parser=deepseekv4
    - --reasoning-parser=deepseek-v4
  gpus: {count: 4}
  # The KV cache moves by RDMA. Give the name under which your device plugin offers it.
  rdma: {resource: rdma/hca, count: 1}
prefill: {replicas: 1}
decode: {replicas: 1}
router: {enabled: true}
