# Values for the prometheus-adapter chart. They give the autoscaler each replica's mean wait for the device.
# A replica that has had no request counts as 0, or the autoscaler would assume that it is at the aim.
rules:
  custom:
    - seriesQuery: 'tensorpier_ready{namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: tensorpier_queue_delay_seconds
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(tensorpier_queue_seconds_sum{<<.LabelMatchers>>}[2m]))
        / (sum by (<<.GroupBy>>) (rate(tensorpier_queue_seconds_count{<<.LabelMatchers>>}[2m])) > 0)
        or 0 * sum by (<<.GroupBy>>) (tensorpier_ready{<<.LabelMatchers>>})
