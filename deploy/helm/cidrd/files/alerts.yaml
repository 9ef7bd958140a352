# docs/operations.md says what to do about each.
groups:
  - name: cidrd
    rules:
      - alert: CidrdPoolNearlyFull
        expr: max by (job, space, pool, family) (cidrd_pool_full_ratio) >= 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} is {{ $value | humanizePercentage }} full in {{ $labels.family }}."
      - alert: CidrdPoolFillingUp
        # The first hour of a series shows a cluster coming up, which is no trend.
        expr: |
          max by (job, space, pool, family) (
            predict_linear(cidrd_pool_full_ratio[6h], 86400) >= 1
            and cidrd_pool_full_ratio < 0.9
            and cidrd_pool_full_ratio offset 1h
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "At this rate, pool {{ $labels.pool }} runs out of {{ $labels.family }} within a day."
      - alert: CidrdNodeWaiting
        expr: max by (job) (cidrd_agent_longest_wait_seconds) > 300
        labels: {severity: critical}
        annotations:
          summary: "A Node has been without a pod range for {{ $value | humanizeDuration }}."
      - alert: CidrdConflict
        expr: max by (job, space, pool, family) (cidrd_conflicts) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} blocks in space {{ $labels.space }} overlap another owner's."
      - alert: CidrdPoolPaused
        expr: max by (job, space, pool) (cidrd_pool_paused) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} is paused, and makes no new grant. Finish the restore or move, then run cidrctl pool resume."
      - alert: CidrdSuspectedLeak
        expr: max by (job) (cidrd_agent_suspected_leaks) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} allocations seem unused, but are not safe to free unseen. Run cidrctl check."
      - alert: CidrdDown
        expr: |
          (group by (job) (last_over_time(cidrd_serving[1d])) unless on (job) cidrd_serving == 1)
          or absent_over_time(cidrd_serving[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No cidrd server is serving."
      - alert: CidrdAgentDown
        expr: group by (job) (last_over_time(cidrd_agent_waiting_nodes[1d])) unless on (job) cidrd_agent_waiting_nodes
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No cidrd agent is running, so new Nodes get no pod range."
