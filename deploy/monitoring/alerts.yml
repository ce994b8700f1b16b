# A run's own metrics move to another instance when a standby takes over, so each rule drops the instance.
groups:
  - name: mqrl
    rules:
      - alert: MqrlNoLearner
        expr: max by (run) (mqrl_leading) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No learner leads the run {{ $labels.run }}. Read the learner's log.

      - alert: MqrlRedisUnreachable
        expr: count by (run) (mqrl_redis_up == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} supervisors of the run {{ $labels.run }} cannot reach Redis."

      - alert: MqrlStalled
        expr: >-
          max by (run) (mqrl_state{state="running"}) == 1
          and max by (run) (changes(mqrl_updates[5m])) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The run {{ $labels.run }} makes no updates. `mqrl status` says what it waits for.

      - alert: MqrlWorkersFailing
        expr: max by (run, role) (mqrl_failing_workers) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value }} {{ $labels.role }} workers of the run {{ $labels.run }} cannot use Redis or the store.
            `mqrl workers` gives the cause.

      - alert: MqrlRestartLoop
        expr: max by (run, role) (increase(mqrl_restarts_total[15m]) / clamp_min(mqrl_processes, 1)) > 5
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.role }} of the run {{ $labels.run }} keeps failing. Its log has the traceback.

      - alert: MqrlStepsLost
        expr: >-
          max by (run) (mqrl_steps{fate="lost"})
          - min by (run) (min_over_time(mqrl_steps{fate="lost"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            The run {{ $labels.run }} lost {{ $value }} steps. Redis lost data, or a checkpoint was damaged.

      - alert: MqrlStepsQuarantined
        expr: >-
          max by (run) (mqrl_steps{fate="quarantined"})
          - min by (run) (min_over_time(mqrl_steps{fate="quarantined"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The run {{ $labels.run }} refused {{ $value }} steps. `mqrl queue dead` gives the reasons.

      - alert: MqrlStepsDropped
        expr: >-
          sum by (run) (delta(mqrl_steps{fate="dropped"}[10m]))
          / sum by (run) (delta(mqrl_produced_steps[10m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The run {{ $labels.run }} drops {{ $value | humanizePercentage }} of its steps as stale.
            `mqrl workers` shows whose they are.

      - alert: MqrlRunGone
        expr: max by (run) (max_over_time(mqrl_leading[1h])) unless max by (run) (mqrl_leading)
        for: 2m
        labels: {severity: info}
        annotations:
          summary: No role of the run {{ $labels.run }} answers. `mqrl status` says whether it has finished.
