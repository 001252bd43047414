rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: starvation takes many calls and an old one on the same replica
    interval: 1m
    input_series:
      - { series: 'tarpit_blocked_seconds_total{job="j",instance="stuck",proxy="p",cause="injected"}', values: 0+240x10 }
      - { series: 'tarpit_blocked_seconds_total{job="j",instance="stuck",proxy="p",cause="queued"}', values: 0+240x10 }
      - { series: 'tarpit_oldest_in_flight_seconds{job="j",instance="stuck",proxy="p"}', values: 30+0x10 }
      - { series: 'tarpit_blocked_seconds_total{job="j",instance="busy",proxy="p",cause="upstream"}', values: 0+6000x10 }
      - { series: 'tarpit_oldest_in_flight_seconds{job="j",instance="busy",proxy="p"}', values: 0.1+0x10 }
      - { series: 'tarpit_blocked_seconds_total{job="j",instance="one",proxy="p",cause="upstream"}', values: 0+60x10 }
      - { series: 'tarpit_oldest_in_flight_seconds{job="j",instance="one",proxy="p"}', values: 30+0x10 }
    alert_rule_test:
      - { alertname: TarpitStarvationBuilding, eval_time: 1m, exp_alerts: [] }
      - alertname: TarpitStarvationBuilding
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: stuck, proxy: p }
            exp_annotations: { summary: 8 calls are waiting at p on stuck. }

  - name: ages do not add up across replicas
    interval: 1m
    input_series:
      - { series: 'tarpit_oldest_in_flight_seconds{job="j",instance="a",proxy="p",route="r"}', values: 0 60 120 180 0 }
      - { series: 'tarpit_oldest_in_flight_seconds{job="j",instance="b",proxy="p",route="r"}', values: 90+0x4 }
    alert_rule_test:
      - { alertname: TarpitCallerWithoutTimer, eval_time: 2m, exp_alerts: [] }
      - alertname: TarpitCallerWithoutTimer
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, proxy: p, route: r }
            exp_annotations: { summary: A caller of p has waited 3m 0s without giving up. }
      - { alertname: TarpitCallerWithoutTimer, eval_time: 4m, exp_alerts: [] }

  - name: one replica that did not roll back is enough, even if a scrape fails
    interval: 1m
    input_series:
      - { series: 'tarpit_rule_armed{job="j",instance="a",proxy="p",rule="left"}', values: 1+0x30 stale 1+0x40 }
      - { series: 'tarpit_rule_armed{job="j",instance="b",proxy="p",rule="left"}', values: 1+0x10 0+0x60 }
      - { series: 'tarpit_rule_armed{job="j",instance="a",proxy="p",rule="lifted"}', values: 1+0x50 0+0x20 }
    alert_rule_test:
      - { alertname: TarpitFaultLeftArmed, eval_time: 59m, exp_alerts: [] }
      - alertname: TarpitFaultLeftArmed
        eval_time: 61m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, proxy: p, rule: left }
            exp_annotations: { summary: The rule left has been armed on p for over an hour. }

  - name: a punctual replica does not hide a late one, and an idle one is not late
    interval: 1m
    input_series:
      - { series: 'tarpit_timer_lateness_seconds_bucket{job="j",instance="late",le="0.025"}', values: 0+75x15 }
      - { series: 'tarpit_timer_lateness_seconds_count{job="j",instance="late"}', values: 0+100x15 }
      - { series: 'tarpit_timer_lateness_seconds_bucket{job="j",instance="punctual",le="0.025"}', values: 0+99900x15 }
      - { series: 'tarpit_timer_lateness_seconds_count{job="j",instance="punctual"}', values: 0+100000x15 }
      - { series: 'tarpit_timer_lateness_seconds_bucket{job="j",instance="idle",le="0.025"}', values: 0+0x15 }
      - { series: 'tarpit_timer_lateness_seconds_count{job="j",instance="idle"}', values: 0+0x15 }
    alert_rule_test:
      - { alertname: TarpitTimersLate, eval_time: 4m, exp_alerts: [] }
      - alertname: TarpitTimersLate
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: late }
            exp_annotations: { summary: 25% of the timers on late fire over 25 ms late. }
