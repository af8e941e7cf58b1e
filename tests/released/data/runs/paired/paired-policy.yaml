thresholds: {time: 150%, memory: off}
