# DeepSeek-V4-Flash as one engine, on the eight GPUs of one node.
model:
  path: /models/DeepSeek-V4-Flash
  volume:
    persistentVolumeClaim: {claimName: models}
engine:
  args:
    - --served-model-name=deepseek-ai/DeepSeek-V4-Flash
    - --tp-size=8
    - --tool-call-parser=deepseekv4
    - --reasoning-parser=deepseek-v4
