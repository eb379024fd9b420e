# One bit of a worker's parameters flips. It must be found, and repaired from another replica.
# The job needs three replicas or more.
faults:
  - fault: bit-flip
    rank: 1
expect:
  action: report
  steps_lost: 0
  final_size: same
