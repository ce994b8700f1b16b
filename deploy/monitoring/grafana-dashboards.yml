apiVersion: 1
providers:
  - {name: mqrl, type: file, options: {path: /dashboards}}
