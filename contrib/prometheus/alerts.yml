groups:
  - name: sliding_ratelimit
    rules:
      - alert: RateLimitStoreDown
        expr: caddy_sliding_ratelimit_store_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot use the store of zone {{ $labels.zone }}, so on_error applies"

      # A backlog or a failing key can cause these two while store_up stays 1.
      - alert: RateLimitFallingBack
        expr: >-
          rate(caddy_sliding_ratelimit_fallback_decisions_total[5m])
          / sum without (decision) (rate(caddy_sliding_ratelimit_decisions_total[5m])) > 0.001
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} decides {{ $value | humanizePercentage }} of zone {{ $labels.zone }} without its store, so the limit is not exact"

      - alert: RateLimitStoreErrors
        expr: rate(caddy_sliding_ratelimit_store_errors_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Calls of zone {{ $labels.zone }} to its store keep failing on {{ $labels.instance }}; the log has the cause"

      - alert: RateLimitStoreSlow
        expr: histogram_quantile(0.99, sum by (instance, zone, le) (rate(caddy_sliding_ratelimit_store_duration_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The store of zone {{ $labels.zone }} holds 1% of requests for over 50 ms on {{ $labels.instance }}"

      # The second half of these two is for a count that rises before a new node's first scrape.
      - alert: RateLimitStoreLostData
        expr: >-
          increase(caddy_sliding_ratelimit_store_losses_total[15m]) > 0
          or (caddy_sliding_ratelimit_store_losses_total > 0
            unless last_over_time(caddy_sliding_ratelimit_store_losses_total[1d] offset 15m))
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} found that the store of zone {{ $labels.zone }} has lost its data, so clients have fresh quotas"

      - alert: RateLimitJournalDropping
        expr: >-
          increase(caddy_sliding_ratelimit_journal_dropped_total[15m]) > 0
          or (caddy_sliding_ratelimit_journal_dropped_total > 0
            unless last_over_time(caddy_sliding_ratelimit_journal_dropped_total[1d] offset 15m))
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has dropped changes that the store of zone {{ $labels.zone }} will never get; the log has the cause"

      - alert: RateLimitJournalWaiting
        expr: caddy_sliding_ratelimit_journal_changes > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} changes of zone {{ $labels.zone }} wait on {{ $labels.instance }} for the store, and a crash would lose them"

      - alert: RateLimitRefusingMany
        expr: >-
          sum by (zone) (rate(caddy_sliding_ratelimit_decisions_total{decision="refused"}[5m]))
          / sum by (zone) (rate(caddy_sliding_ratelimit_decisions_total[5m])) > 0.2
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Zone {{ $labels.zone }} refuses {{ $value | humanizePercentage }} of its requests"

      - alert: RateLimitEvicting
        expr: rate(caddy_sliding_ratelimit_evictions_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Zone {{ $labels.zone }} is at max_size on {{ $labels.instance }} and forgets the keys that have used least"
