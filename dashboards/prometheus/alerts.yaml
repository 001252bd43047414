groups:
  - name: tarpit
    rules:
      # Per replica, because a pool belongs to one caller. The age tells stuck calls from heavy, healthy traffic.
      - alert: TarpitStarvationBuilding
        expr: |
          sum by (job, instance, proxy) (rate(tarpit_blocked_seconds_total[2m])) > 5
          and max by (job, instance, proxy) (tarpit_oldest_in_flight_seconds) > 10
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: '{{ printf "%.0f" $value }} calls are waiting at {{ $labels.proxy }} on {{ $labels.instance }}.'

      - alert: TarpitCallerWithoutTimer
        expr: max by (job, proxy, route) (tarpit_oldest_in_flight_seconds) > 120
        labels: { severity: warning }
        annotations:
          summary: A caller of {{ $labels.proxy }} has waited {{ $value | humanizeDuration }} without giving up.

      - alert: TarpitFaultLeftArmed
        expr: max by (job, proxy, rule) (max_over_time(tarpit_rule_armed[2m])) == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: The rule {{ $labels.rule }} has been armed on {{ $labels.proxy }} for over an hour.

      # A share at a bucket's edge is exact, which a quantile is not.
      - alert: TarpitTimersLate
        expr: |
          1 - sum by (job, instance) (rate(tarpit_timer_lateness_seconds_bucket{le="0.025"}[5m]))
            / sum by (job, instance) (rate(tarpit_timer_lateness_seconds_count[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: '{{ $value | humanizePercentage }} of the timers on {{ $labels.instance }} fire over 25 ms late.'
