# Every node counts the whole job's events, so the rules take the largest count and not the sum.
groups:
  - name: reknit
    rules:
      - alert: ReknitJobStandsStill
        expr: min by (job_name) (reknit_step_age_seconds) > 900
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} has made no step for 15 minutes
          description: "Run `reknit status` and `reknit stacks` on one of its nodes. Raise this above the longest evaluation."
      # It began, has not finished since, and no node tells of it. In a pod, kube-state-metrics says
      # whether it has finished, so there the Job must have the job's name.
      - alert: ReknitJobHasDied
        expr: |
          max by (job_name) (max_over_time(reknit_job_start_time_seconds[1h]))
          unless on (job_name) reknit_job_start_time_seconds
          unless max by (job_name) (max_over_time(reknit_job_finish_time_seconds[1h]))
            >= max by (job_name) (max_over_time(reknit_job_start_time_seconds[1h]))
          unless on (job_name) last_over_time(kube_job_complete{condition="true"}[1h]) == 1
          unless on (job_name) last_over_time(kube_job_status_suspended[1h]) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} has failed, or all of its nodes are gone
          description: "The end of its log, or of its event log, says why."
      - alert: ReknitJobWaitsForSeats
        expr: max by (job_name) (reknit_holding) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} waits for a repair, and does not train
          description: "Start a spare, or bring the lost node back."
      - alert: ReknitJobBelowFullSize
        expr: max by (job_name) (reknit_ranks) < max by (job_name) (reknit_seats)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} has had only {{ $value }} ranks for 30 minutes
          description: "`reknit status` shows which seats are empty, and why."
      - alert: ReknitFaultsAreFrequent
        expr: max by (job_name) (sum without (cause) (increase(reknit_faults_total[1h]))) > 10
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} has had over 10 faults in an hour
          description: "`reknit report` lists the causes by node."
      - alert: ReknitStraggler
        expr: reknit_computing_seconds > on (job_name) group_left 1.5 * quantile by (job_name) (0.5, reknit_computing_seconds)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Seat {{ $labels.seat }} on node {{ $labels.node_name }} is slower than the rest of job {{ $labels.job_name }}
          description: "Check the node, or take it out with `reknit drain`. Stages of a pipeline may differ by design."
      - alert: ReknitNodeSetAside
        expr: max by (job_name) (increase(reknit_node_changes_total{change=~"quarantined|barred|given_up"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} has set a node aside
          description: "`reknit events` says which, and why."
      - alert: ReknitCheckpointFails
        expr: max by (job_name) (increase(reknit_checkpoints_total{result="failed"}[30m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} could not save a checkpoint
          description: "Check the room in its folder. The earlier checkpoints stand."
      - alert: ReknitStoreIsAway
        expr: max by (job_name) (reknit_store_away) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The store of job {{ $labels.job_name }} is away, so no fault can be answered
          description: "Start it again with the data that it had."
      - alert: ReknitNodeHasNoLeader
        expr: reknit_has_leader == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node_name }} of job {{ $labels.job_name }} hears no leader
          description: "Check the network between the nodes."
