self-hosted-runner:
  labels: [a100x2]
