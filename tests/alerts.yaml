# For `promtool test rules`.
rule_files: [../deploy/helm/cidrd/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'cidrd_pool_full_ratio{job="j", pool="full", family="ipv4"}', values: 0.95x200}
      - {series: 'cidrd_pool_full_ratio{job="j", pool="steady", family="ipv4"}', values: 0.89x200}
      - {series: 'cidrd_pool_full_ratio{job="j", pool="fast", family="ipv6"}', values: 0.2+0.0006x200}
      - {series: 'cidrd_pool_full_ratio{job="j", pool="slow", family="ipv6"}', values: 0.2+0.0004x200}
    alert_rule_test:
      - {eval_time: 4m, alertname: CidrdPoolNearlyFull}
      - eval_time: 3h
        alertname: CidrdPoolNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, job: j, pool: full, family: ipv4}
            exp_annotations: {summary: Pool full is 95% full in ipv4.}
      - {eval_time: 1h, alertname: CidrdPoolFillingUp}
      - eval_time: 3h
        alertname: CidrdPoolFillingUp
        exp_alerts:
          - exp_labels: {severity: warning, job: j, pool: fast, family: ipv6}
            exp_annotations: {summary: "At this rate, pool fast runs out of ipv6 within a day."}

  - interval: 1m
    input_series:
      - {series: 'cidrd_agent_longest_wait_seconds{job="stuck"}', values: 0+60x20}
      - {series: 'cidrd_agent_longest_wait_seconds{job="busy"}', values: 20x20}
      - {series: 'cidrd_conflicts{job="j", space="lab", pool="a", family="ipv4"}', values: 2x20}
      - {series: 'cidrd_conflicts{job="j", space="lab", pool="b", family="ipv4"}', values: 2 2 0x18}
      - {series: 'cidrd_pool_paused{job="j", pool="a"}', values: 1x20}
      - {series: 'cidrd_pool_paused{job="j", pool="b"}', values: 1x5 0x15}
    alert_rule_test:
      - {eval_time: 5m, alertname: CidrdNodeWaiting}
      - eval_time: 6m
        alertname: CidrdNodeWaiting
        exp_alerts:
          - exp_labels: {severity: critical, job: stuck}
            exp_annotations: {summary: A Node has been without a pod range for 6m 0s.}
      - eval_time: 6m
        alertname: CidrdConflict
        exp_alerts:
          - exp_labels: {severity: critical, job: j, space: lab, pool: a, family: ipv4}
            exp_annotations: {summary: 2 blocks in space lab overlap another owner's.}
      - eval_time: 16m
        alertname: CidrdPoolPaused
        exp_alerts:
          - exp_labels: {severity: warning, job: j, pool: a}
            exp_annotations: {summary: "Pool a is paused, and makes no new grant. Finish the restore or move, then run cidrctl pool resume."}

  - interval: 1m
    input_series:
      - {series: 'cidrd_serving{job="gone"}', values: 1 1 stale}
      - {series: 'cidrd_serving{job="stuck"}', values: 0x20}
      - {series: 'cidrd_serving{job="replicas", instance="a"}', values: 1 1 stale}
      - {series: 'cidrd_serving{job="replicas", instance="b"}', values: 1x20}
      - {series: 'cidrd_agent_waiting_nodes{job="gone"}', values: 0 0 stale}
      - {series: 'cidrd_agent_waiting_nodes{job="replicas"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 1m, alertname: CidrdDown}
      - eval_time: 10m
        alertname: CidrdDown
        exp_alerts:
          - {exp_labels: {severity: critical, job: gone}, exp_annotations: &down {summary: No cidrd server is serving.}}
          - {exp_labels: {severity: critical, job: stuck}, exp_annotations: *down}
      - eval_time: 10m
        alertname: CidrdAgentDown
        exp_alerts:
          - exp_labels: {severity: critical, job: gone}
            exp_annotations: {summary: "No cidrd agent is running, so new Nodes get no pod range."}

  # A server that was never scraped.
  - interval: 1m
    alert_rule_test:
      - eval_time: 10m
        alertname: CidrdDown
        exp_alerts:
          - {exp_labels: {severity: critical}, exp_annotations: *down}

  - interval: 1m
    input_series:
      - {series: 'cidrd_agent_suspected_leaks{job="leaky"}', values: 2x30}
      - {series: 'cidrd_agent_suspected_leaks{job="tight"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: CidrdSuspectedLeak}
      - eval_time: 20m
        alertname: CidrdSuspectedLeak
        exp_alerts:
          - exp_labels: {severity: warning, job: leaky}
            exp_annotations: {summary: "2 allocations seem unused, but are not safe to free unseen. Run cidrctl check."}
