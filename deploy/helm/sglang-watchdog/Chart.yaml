apiVersion: v2
name: sglang-watchdog
description: SGLang under its watchdog, as one engine, a prefill/decode pair or a group of hosts
version: 0.2.0
appVersion: 0.2.0
# The pods' `sleep` hook is on by default from this release.
kubeVersion: ">=1.30.0-0"
